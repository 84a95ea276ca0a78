// Spreads a kernel's tasks over the worker's cores, and gives each thread scratch memory.
//
// Unlike at an OpenMP barrier, the caller waits only for tasks that a helper thread has claimed, so
// a helper that lost its core to another process holds nothing up. Idle helpers sleep.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>
#if defined(__linux__)
#include <pthread.h>
#include <sched.h>
#endif

namespace {

// Core sharing: a neighbouring worker's cores may be used while it keeps a shared byte set.
struct BorrowArgs {
  const std::atomic<bool>* is_idle;  // This byte must stay mapped until exit.
  const int64_t* cpus;               // If there are none, the threads may run on any CPU.
  int64_t num_cpus, num_threads;
};

class ThreadPool {
 public:
  // The pool is never destroyed, since its threads outlive the interpreter.
  static ThreadPool& instance() {
    static ThreadPool* pool = new ThreadPool;
    return *pool;
  }

  // Starts the threads on the neighbour's cores. Call it at most once, and before any job.
  void borrow(const BorrowArgs& a) {
    neighbour_is_idle_ = a.is_idle;
    for (; shared_.size < a.num_threads; ++shared_.size) {
      std::thread([this, cpus = std::vector<int64_t>(a.cpus, a.cpus + a.num_cpus)] {
        move_to_shared_cores(cpus);
        help(shared_, [this] { return can_use_shared_cores(); });
      }).detach();
    }
  }

  // Returns how many threads a job that asks for num_threads would have now.
  int64_t width(int64_t num_threads) const { return num_threads + (can_use_shared_cores() ? shared_.size : 0); }

  // Runs task(0) … task(count - 1) on up to num_threads threads, the caller's included, and on the
  // shared cores while the neighbour is idle.
  void run(int64_t num_threads, int64_t count, const std::function<void(int64_t)>& task) {
    if (width(num_threads) <= 1 || count <= 1) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    std::lock_guard<std::mutex> one_job(job_mutex_);
    for (; own_.size < num_threads - 1; ++own_.size) {
      std::thread([this, index = own_.size] { help(own_, [&] { return index < helpers_wanted_; }); }).detach();
    }
    task_ = &task;
    count_ = count;
    unfinished_ = count;
    helpers_wanted_ = num_threads - 1;
    unclaimed_ = count;
    own_.wake();
    if (can_use_shared_cores()) shared_.wake();
    work([] { return true; });
    wait_for_claimed_tasks();
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Helpers {
    int64_t size = 0;
    std::atomic<int64_t> num_asleep{0};
    std::mutex mutex;
    std::condition_variable woken;

    void wake() {
      if (num_asleep == 0) return;
      std::lock_guard<std::mutex> lock(mutex);
      woken.notify_all();
    }
  };

  // A yield would give this core to any process of a low priority for a whole time slice, which is
  // far longer than a task. So it comes only once a helper seems to have lost its own core.
  void wait_for_claimed_tasks() const {
    const auto start_yielding = Clock::now() + std::chrono::microseconds(200);
    while (unfinished_ > 0) {
      if (Clock::now() > start_yielding) std::this_thread::yield();
    }
  }

  bool can_use_shared_cores() const { return neighbour_is_idle_ && *neighbour_is_idle_; }

  static void move_to_shared_cores([[maybe_unused]] const std::vector<int64_t>& cpus) {
#if defined(__linux__)
    pthread_setname_np(pthread_self(), "borrowed");
    cpu_set_t set = {};
    for (const int64_t cpu : cpus) CPU_SET(cpu, &set);
    if (!cpus.empty()) sched_setaffinity(0, sizeof set, &set);
#endif
  }

  template <class MayRun>
  void work(MayRun may_run) {
    for (int64_t left = unclaimed_; left > 0 && may_run(); left = unclaimed_) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      // The claim keeps run() from returning, so task_ and count_ are this job's.
      (*task_)(count_ - left);
      --unfinished_;
    }
  }

  template <class MayRun>
  void help(Helpers& group, MayRun may_run) {
    const auto wanted = [&] { return unclaimed_ > 0 && may_run(); };
    for (;;) {
      // The kernels of one step follow each other sooner than a sleeping thread could wake.
      const auto give_up = Clock::now() + std::chrono::microseconds(300);
      while (!wanted() && may_run() && Clock::now() < give_up) std::this_thread::yield();
      if (!wanted()) {
        std::unique_lock<std::mutex> lock(group.mutex);
        ++group.num_asleep;
        group.woken.wait(lock, wanted);
        --group.num_asleep;
      }
      work(may_run);
    }
  }

  std::mutex job_mutex_;
  Helpers own_, shared_;
  const std::atomic<bool>* neighbour_is_idle_ = nullptr;
  const std::function<void(int64_t)>* task_ = nullptr;
  int64_t count_ = 0;
  std::atomic<int64_t> unclaimed_{0}, unfinished_{0}, helpers_wanted_{0};
};

inline void borrow(const BorrowArgs& a) { ThreadPool::instance().borrow(a); }

// Returns room in the buffer for `count` floats, aligned to a cache line.
inline float* room_in(std::vector<float>& buffer, int64_t count) {
  if (static_cast<int64_t>(buffer.size()) < count + 16) buffer.resize(count + 16);
  return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(buffer.data()) + 63) & ~uintptr_t{63});
}

// A kernel may prepare inputs in one buffer, and read them while its tasks use the other.
enum ScratchPurpose { kInputScratch, kTaskScratch };

// Returns room that is valid until this thread's next call with the same Purpose.
template <ScratchPurpose Purpose>
float* scratch(int64_t count) {
  thread_local std::vector<float> buffer;
  return room_in(buffer, count);
}

// Room for floats that pass from one kernel to another. A thread's buffers form a stack, so the next
// Temporary reuses the memory of one that has just ended, while that is still in the CPU's cache.
class Temporary {
 public:
  explicit Temporary(int64_t count) {
    if (num_in_use_ == buffers_.size()) buffers_.emplace_back();
    data_ = room_in(buffers_[num_in_use_], count);
    ++num_in_use_;
  }
  Temporary(const Temporary&) = delete;
  ~Temporary() { --num_in_use_; }

  operator float*() const { return data_; }

 private:
  static inline thread_local std::vector<std::vector<float>> buffers_;
  static inline thread_local size_t num_in_use_ = 0;
  float* data_;
};

}  // namespace
