// Spreads a kernel's tasks over the worker's cores, and gives each thread scratch memory.
//
// Unlike an OpenMP barrier, the caller waits only for tasks that a helper has claimed, so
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

// Another worker's cores, which may be used while a byte that it writes is set.
struct BorrowArgs {
  const std::atomic<bool>* is_idle;  // Must stay mapped.
  const int64_t* cpus;               // With none, the threads run anywhere.
  int64_t num_cpus, num_threads;
};

class ThreadPool {
 public:
  // Never destroyed: helpers outlive the interpreter.
  static ThreadPool& instance() {
    static ThreadPool* pool = new ThreadPool;
    return *pool;
  }

  // Once at most, and before any job.
  void borrow(const BorrowArgs& a) {
    lender_is_idle_ = a.is_idle;
    for (; borrowed_.size < a.num_threads; ++borrowed_.size) {
      std::thread([this, cpus = std::vector<int64_t>(a.cpus, a.cpus + a.num_cpus)] {
        settle_as_borrowed(cpus);
        help(borrowed_, [this] { return is_lent(); });
      }).detach();
    }
  }

  // How many threads a job that asks for num_threads would have now.
  int64_t width(int64_t num_threads) const { return num_threads + (is_lent() ? borrowed_.size : 0); }

  // Runs task(0) … task(count - 1) on up to num_threads threads, the caller's included, and on any borrowed.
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
    if (is_lent()) borrowed_.wake();
    work([] { return true; });
    while (unfinished_ > 0) std::this_thread::yield();
  }

 private:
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

  bool is_lent() const { return lender_is_idle_ && *lender_is_idle_; }

  static void settle_as_borrowed([[maybe_unused]] const std::vector<int64_t>& cpus) {
#if defined(__linux__)
    pthread_setname_np(pthread_self(), "borrowed");
    cpu_set_t set = {};
    for (const int64_t cpu : cpus) CPU_SET(cpu, &set);
    if (!cpus.empty()) sched_setaffinity(0, sizeof set, &set);
#endif
  }

  template <class May>
  void work(May may) {
    for (int64_t left = unclaimed_; left > 0 && may(); left = unclaimed_) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      // The claim keeps run() from returning, so task_ and count_ are this job's.
      (*task_)(count_ - left);
      --unfinished_;
    }
  }

  template <class May>
  void help(Helpers& group, May may) {
    using Clock = std::chrono::steady_clock;
    const auto wanted = [&] { return unclaimed_ > 0 && may(); };
    for (;;) {
      // The kernels of one step follow each other sooner than a sleeper could wake.
      const auto give_up = Clock::now() + std::chrono::microseconds(300);
      while (!wanted() && may() && Clock::now() < give_up) std::this_thread::yield();
      if (!wanted()) {
        std::unique_lock<std::mutex> lock(group.mutex);
        ++group.num_asleep;
        group.woken.wait(lock, wanted);
        --group.num_asleep;
      }
      work(may);
    }
  }

  std::mutex job_mutex_;
  Helpers own_, borrowed_;
  const std::atomic<bool>* lender_is_idle_ = nullptr;
  const std::function<void(int64_t)>* task_ = nullptr;
  int64_t count_ = 0;
  std::atomic<int64_t> unclaimed_{0}, unfinished_{0}, helpers_wanted_{0};
};

inline void borrow(const BorrowArgs& a) { ThreadPool::instance().borrow(a); }

// At least `count` floats, aligned to a cache line, valid until this thread's next call for that Purpose.
template <int Purpose = 0>
float* scratch(int64_t count) {
  thread_local std::vector<float> buffer;
  if (static_cast<int64_t>(buffer.size()) < count + 16) buffer.resize(count + 16);
  return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(buffer.data()) + 63) & ~uintptr_t{63});
}

}  // namespace
