// The worker threads.
#pragma once

#include <chrono>
#include <functional>

#include "kernel.h"

namespace anygemm {

// The threads that one call may use. It lives on the calling thread, which also works.
class Team {
public:
    // Between its tasks, the calling thread asks `interrupted(context)` every few hundredths of a second.
    Team(int size, bool (*interrupted)(void*), void* context)
        : size_(size), interrupted_(interrupted), context_(context) {}

    int size() const { return size_; }

    // Runs task(0) to task(count - 1), in any order and on any thread. False if it was interrupted.
    template <class Task>
    [[nodiscard]] bool for_each(Index count, const Task& task) {
        return run(count, [](const void* closure, Index index) { (*static_cast<const Task*>(closure))(index); }, &task);
    }

private:
    using Clock = std::chrono::steady_clock;

    bool run(Index count, void (*call)(const void*, Index), const void* closure);
    bool should_stop();

    int size_;
    bool (*interrupted_)(void*);
    void* context_;
    Clock::time_point last_asked_ = Clock::now();
};

// Runs `work` without the GIL, on up to that many threads, and raises what a signal handler raised meanwhile.
void with_team(int threads, const std::function<bool(Team&)>& work);

}  // namespace anygemm
