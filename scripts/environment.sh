# Sourced by the other scripts. `environment EXTRAS` makes or updates a virtual environment and puts it on PATH.
# PYTHON names the interpreter, JKV_VENV the folder, and JKV_CONSTRAINTS a pip constraints file.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

environment() {
    local venv=${JKV_VENV:-$root/.venv} extras=${1:-} python stamp
    if [ ! -x "$venv/bin/pip" ]; then
        for python in ${PYTHON:+"$PYTHON"} python3 python3.13 python3.12 python3.11 python ""; do
            "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
        done
        [ -n "$python" ] || { echo "jkv needs Python 3.11 or later; set PYTHON to one." >&2; return 1; }
        echo "Making an environment in $venv" >&2
        "$python" -m venv "$venv"
    fi
    stamp=$venv/.installed-$({ echo "$extras"; cat "$root/pyproject.toml" ${JKV_CONSTRAINTS:+"$JKV_CONSTRAINTS"}; } | cksum | cut -d' ' -f1)
    if [ ! -e "$stamp" ]; then
        echo "Installing jkv${extras:+[$extras]}; the first time takes a minute or two" >&2
        "$venv/bin/pip" install -qq ${JKV_CONSTRAINTS:+-c "$JKV_CONSTRAINTS"} -e "$root${extras:+[$extras]}" >&2
        touch "$stamp"
    fi
    export PATH=$venv/bin:$PATH
}
