// The kernels' thread pool.
#pragma once

// How many threads share a call, the caller included. Set once, when the library loads.
extern int thread_count;

void run_tasks(long count, void (*run)(const void* context, long task), const void* context);

// Runs body(0) .. body(count - 1). A thread takes neighbouring tasks in order, so it may prefetch the next.
template <class Body>
void parallel_for(long count, const Body& body) {
  run_tasks(count, [](const void* context, long task) { (*static_cast<const Body*>(context))(task); }, &body);
}

// Called by a task that streams through memory from `data` on. Steps repeat, so a worker remembers where its
// next call began last time, and prefetches from there while XLA runs the small ops in between.
void note_stream(const void* data);

// Memory that a thread keeps between calls. Its contents do not survive growth.
class Scratch {
 public:
  template <class T>
  T* get(long count) {
    return static_cast<T*>(reserve(count * sizeof(T)));
  }
  ~Scratch();

 private:
  void* reserve(long bytes);
  void* data_ = nullptr;
  long bytes_ = 0;
};
