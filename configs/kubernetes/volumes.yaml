# Shared by every pod, so both need a storage class that offers ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: jkv-weights
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
---
# Whoever can write here can make the servers run their code.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: jkv-compile-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
