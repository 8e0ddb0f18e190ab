// A step makes hundreds of calls of tens of microseconds each, so workers spin between calls. The caller
// works too and takes over the share of any worker that has not turned up, so a busy machine costs no stall.
#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <time.h>

#include <atomic>
#include <cstdlib>

int thread_count = 1;

namespace {

constexpr int kMaxThreads = 256;
// In nanoseconds. An idle worker spins, then offers its core to other threads, then sleeps.
constexpr long kWorkerSpin = 100'000, kWorkerYield = 1'000'000, kCallerSpin = 200'000, kCallerNap = 20'000;
constexpr long kLookaheadBytes = 256 << 10;

struct alignas(64) Share {
  std::atomic<long> next;
  long end;
};

struct {
  Share shares[kMaxThreads];
  void (*run)(const void*, long);
  const void* context;
  int threads = 1;
  long calls = 0;
  alignas(64) std::atomic<long> open{0};  // the number of the call that workers may join, or 0
  alignas(64) std::atomic<int> joined{0};
  alignas(64) std::atomic<int> asleep{0};
  std::atomic<bool> taken{false};
  pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
} pool;

// See note_stream.
class Lookahead {
 public:
  void call_starts() { fresh_ = true; }
  void note(uintptr_t stream) {
    if (!fresh_) return;
    fresh_ = false;
    after(last_) = stream;
    at_ = after(last_ = stream);
    end_ = at_ ? at_ + kLookaheadBytes : 0;
  }
  // A wrong or freed address does no harm: a prefetch cannot fault.
  void advance() {
    for (int i = 0; i < 16 && at_ < end_; i++, at_ += 64)
      __builtin_prefetch(reinterpret_cast<void*>(at_), 0, 2);
  }

 private:
  uintptr_t& after(uintptr_t stream) { return after_[stream / 64 % 2039]; }
  uintptr_t after_[2039], last_, at_, end_;
  bool fresh_;
};
thread_local Lookahead lookahead;

long now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000L + time.tv_nsec;
}

template <class Ready>
bool wait_briefly(Ready ready, long spin, long limit) {
  for (long start = now(); !ready();) {
    long waited = now() - start;
    if (waited > limit) return false;
    if (waited > spin) sched_yield();
  }
  return true;
}

void work(int thread) {
  for (int i = 0; i < pool.threads; i++) {
    Share& share = pool.shares[(thread + i) % pool.threads];
    for (long task; share.next < share.end && (task = share.next++) < share.end;)
      pool.run(pool.context, task);
  }
}

void* worker(void* thread) {
  for (long done = 0, call = 0;; done = call) {
    auto called = [&] {
      lookahead.advance();
      return (call = pool.open) != 0 && call != done;
    };
    if (!wait_briefly(called, kWorkerSpin, kWorkerYield)) {
      pthread_mutex_lock(&pool.mutex);
      for (pool.asleep++; !called();) pthread_cond_wait(&pool.wake, &pool.mutex);
      pool.asleep--;
      pthread_mutex_unlock(&pool.mutex);
    }
    lookahead.call_starts();
    pool.joined++;
    if (pool.open == call) work(reinterpret_cast<long>(thread));
    pool.joined--;
  }
}

void start_workers() {
  for (pthread_t id; pool.threads < thread_count && pool.threads < kMaxThreads; pool.threads++) {
    if (pthread_create(&id, nullptr, worker, reinterpret_cast<void*>(long{pool.threads}))) break;
    pthread_detach(id);
  }
}

}  // namespace

void run_tasks(long count, void (*run)(const void*, long), const void* context) {
  // Several devices or engines may call at once. One gets the workers and the others work alone.
  if (count < 2 || thread_count < 2 || pool.taken.exchange(true)) {
    for (long task = 0; task < count; task++) run(context, task);
    return;
  }
  if (pool.calls == 0) start_workers();
  pool.run = run;
  pool.context = context;
  for (int i = 0; i < pool.threads; i++) {
    pool.shares[i].next.store(count * i / pool.threads, std::memory_order_relaxed);
    pool.shares[i].end = count * (i + 1) / pool.threads;
  }
  pool.open = ++pool.calls;
  if (pool.asleep) {
    pthread_mutex_lock(&pool.mutex);
    pthread_mutex_unlock(&pool.mutex);
    pthread_cond_broadcast(&pool.wake);
  }
  work(0);
  pool.open = 0;
  // A worker that takes longer has lost its core, and napping frees this one for it.
  const timespec nap = {0, kCallerNap};
  if (!wait_briefly([] { return pool.joined == 0; }, kCallerSpin, kCallerSpin))
    while (pool.joined) nanosleep(&nap, nullptr);
  pool.taken = false;
}

void note_stream(const void* data) { lookahead.note(reinterpret_cast<uintptr_t>(data)); }

void* Scratch::reserve(long bytes) {
  if (bytes > bytes_) {
    free(data_);
    if (posix_memalign(&data_, 64, bytes_ = bytes)) abort();
  }
  return data_;
}

Scratch::~Scratch() { free(data_); }
