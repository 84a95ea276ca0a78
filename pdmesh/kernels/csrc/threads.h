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

namespace {

class ThreadPool {
 public:
  // Never destroyed: helpers outlive the interpreter.
  static ThreadPool& instance() {
    static ThreadPool* pool = new ThreadPool;
    return *pool;
  }

  // Runs task(0) … task(count - 1) on up to num_threads threads, the caller's included.
  void run(int64_t num_threads, int64_t count, const std::function<void(int64_t)>& task) {
    if (num_threads <= 1 || count <= 1) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    std::lock_guard<std::mutex> one_job(job_mutex_);
    for (; num_helpers_ < num_threads - 1; ++num_helpers_) {
      std::thread([this, index = num_helpers_] { help(index); }).detach();
    }
    task_ = &task;
    count_ = count;
    unfinished_ = count;
    helpers_wanted_ = num_threads - 1;
    unclaimed_ = count;
    if (num_asleep_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_mutex_);
      wake_.notify_all();
    }
    work();
    while (unfinished_ > 0) std::this_thread::yield();
  }

 private:
  void work() {
    for (int64_t left = unclaimed_; left > 0; left = unclaimed_) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      // The claim keeps run() from returning, so task_ and count_ are this job's.
      (*task_)(count_ - left);
      --unfinished_;
    }
  }

  void help(int64_t index) {
    using Clock = std::chrono::steady_clock;
    const auto wanted = [&] { return unclaimed_ > 0 && index < helpers_wanted_; };
    for (;;) {
      // The kernels of one step follow each other sooner than a sleeper could wake.
      const auto give_up = Clock::now() + std::chrono::microseconds(300);
      while (!wanted() && Clock::now() < give_up) std::this_thread::yield();
      if (!wanted()) {
        std::unique_lock<std::mutex> lock(sleep_mutex_);
        ++num_asleep_;
        wake_.wait(lock, wanted);
        --num_asleep_;
      }
      work();
    }
  }

  std::mutex job_mutex_, sleep_mutex_;
  std::condition_variable wake_;
  const std::function<void(int64_t)>* task_ = nullptr;
  int64_t count_ = 0, num_helpers_ = 0;
  std::atomic<int64_t> unclaimed_{0}, unfinished_{0}, helpers_wanted_{0}, num_asleep_{0};
};

// At least `count` floats, aligned to a cache line, valid until this thread's next call for that Purpose.
template <int Purpose = 0>
float* scratch(int64_t count) {
  thread_local std::vector<float> buffer;
  if (static_cast<int64_t>(buffer.size()) < count + 16) buffer.resize(count + 16);
  return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(buffer.data()) + 63) & ~uintptr_t{63});
}

}  // namespace
