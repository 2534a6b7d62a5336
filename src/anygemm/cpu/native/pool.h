// The worker threads.
#pragma once

#include <chrono>
#include <functional>

#include "kernel.h"

namespace anygemm {

// Work then runs on the threads of the OpenMP runtime that this loaded library uses. False if it uses none.
bool borrow_threads(const char* library);

// The threads that one call may use. It lives on the calling thread, which also works.
class Team {
public:
    // Between its tasks, the calling thread asks `interrupted(context)` every few hundredths of a second.
    // Unless the user chose the size, a team of borrowed threads is as large as their owner's.
    Team(int size, bool is_size_chosen, bool (*interrupted)(void*), void* context);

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

    int size_, borrowed_ = 0;
    bool (*interrupted_)(void*);
    void* context_;
    Clock::time_point last_asked_ = Clock::now();
};

// Runs `work` without the GIL, on up to that many threads, and raises what a signal handler raised meanwhile.
void with_team(int threads, const std::function<bool(Team&)>& work);

}  // namespace anygemm
