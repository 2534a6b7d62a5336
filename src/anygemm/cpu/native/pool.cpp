#include "pool.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <utility>

namespace anygemm {
namespace {

using namespace std::chrono_literals;

// Waking a thread costs more than the gap between two phases, or between two calls in a loop. So a thread with nothing
// to do spins, then offers its core to others, and only then sleeps.
constexpr auto spin_time = 30us, yield_time = 500us;
constexpr auto poll_interval = 50ms;
constexpr std::size_t stack_bytes = 1 << 20;  // Tasks keep tiles on the stack, and some systems' default is small.

constexpr int most_ranges = 64;

// Each thread works through a range of tasks of its own, and then helps with the others' in turn. Neighbouring tasks
// share data, which so stays in one core's cache.
class Job {
public:
    Job(void (*call)(const void*, Index), const void* closure, Index count, int threads)
        : call_(call), closure_(closure), range_count_(std::clamp(threads, 1, most_ranges)) {
        for (int i = 0; i < range_count_; ++i) {
            ranges_[i].next.store(count * i / range_count_, std::memory_order_relaxed);
            ranges_[i].end = count * (i + 1) / range_count_;
        }
    }

    // Runs tasks until none is left, or until `should_stop` is true after one, which stops the other threads too.
    template <class Condition>
    bool work(int seat, const Condition& should_stop) {
        for (int step = 0; step < range_count_; ++step) {
            Range& range = ranges_[(seat + step) % range_count_];
            for (Index index; range.next < range.end && (index = range.next++) < range.end;) {
                call_(closure_, index);
                if (!should_stop()) continue;
                for (int i = 0; i < range_count_; ++i) ranges_[i].next = ranges_[i].end;
                return false;
            }
        }
        return true;
    }

private:
    struct alignas(64) Range {
        std::atomic<Index> next;
        Index end;
    };

    void (*call_)(const void*, Index);
    const void* closure_;
    int range_count_;
    Range ranges_[most_ranges];
};

template <class Condition>
bool spin_until(const Condition& condition) {
    const auto start = std::chrono::steady_clock::now();
    while (!condition()) {
        const auto waited = std::chrono::steady_clock::now() - start;
        if (waited > yield_time) return false;
        if (waited > spin_time) sched_yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
    }
    return true;
}

// One caller has the workers at a time; any other works alone. A caller never waits for a worker to wake, only for
// those that have joined its job, so a busy machine costs speed but cannot stall it.
class Pool {
public:
    bool try_start(Job& job, int helpers) {
        if (taken_.exchange(true)) return false;
        while (workers_ < helpers && spawn()) ++workers_;
        seats_ = helpers;
        job_ = &job;
        ++generation_;
        const int sleepers = sleepers_, missing = helpers - (workers_ - sleepers);
        if (missing > 0) {
            {
                const std::lock_guard lock(mutex_);
            }  // A worker that has just found no job is now waiting.
            if (missing >= sleepers)
                work_.notify_all();
            else
                for (int i = 0; i < missing; ++i) work_.notify_one();
        }
        return true;
    }

    void finish() {
        job_ = nullptr;
        const auto all_left = [this] { return inside_ == 0; };
        if (!spin_until(all_left)) {
            std::unique_lock lock(mutex_);
            caller_sleeps_ = true;
            done_.wait(lock, all_left);
            caller_sleeps_ = false;
        }
        taken_ = false;
    }

private:
    bool spawn() {
        pthread_attr_t attributes;
        pthread_attr_init(&attributes);
        pthread_attr_setstacksize(&attributes, stack_bytes);
        pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
        pthread_t thread;
        const int error =
            pthread_create(&thread, &attributes, [](void* pool) { return static_cast<Pool*>(pool)->serve(); }, this);
        pthread_attr_destroy(&attributes);
        return error == 0;
    }

    void* serve() {
        std::uint64_t seen = 0;
        const auto has_news = [&] { return generation_ != seen; };
        for (bool needed = true;;) {
            if (!needed || !spin_until(has_news)) {
                std::unique_lock lock(mutex_);
                ++sleepers_;
                work_.wait(lock, has_news);
                --sleepers_;
            }
            seen = generation_;
            ++inside_;  // Before the job is read: `finish` withdraws it first and counts second.
            Job* const job = job_;
            const int seat = job ? seats_-- : 0;
            needed = !job || seat > 0;
            if (seat > 0) job->work(seat, [] { return false; });
            if (--inside_ == 0 && caller_sleeps_) {
                const std::lock_guard lock(mutex_);
                done_.notify_one();
            }
        }
        return nullptr;
    }

    std::atomic<bool> taken_{false}, caller_sleeps_{false};
    std::atomic<Job*> job_{nullptr};
    std::atomic<std::uint64_t> generation_{0};
    std::atomic<int> seats_{0}, inside_{0}, sleepers_{0};
    int workers_ = 0;
    std::mutex mutex_;
    std::condition_variable work_, done_;
};

// Two pools that take turns would each spin on the cores that the other is waiting for. So beside PyTorch, tasks run on
// its threads. GNU's, Intel's and LLVM's runtimes all have these entry points.
struct OpenMp {
    void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags);
    int (*most_threads)();
    int (*thread_number)();
    int (*pause)(int kind);  // Null before OpenMP 5.

    // The whole team always starts, since GNU's runtime ends the threads that a smaller one leaves out.
    template <class Work>
    void run(int threads, const Work& work) const {
        auto each = [&] { work(thread_number()); };
        parallel([](void* closure) { (*static_cast<decltype(each)*>(closure))(); }, &each, threads, 0);
    }
};

// Never destroyed: workers may outlive static destructors.
Pool* pool = new Pool;
std::atomic<const OpenMp*> lender{nullptr};
bool is_forked = false;
thread_local bool has_borrowed = false;

// OpenMP waits for every thread, even one that has no task. On a busy machine, or one that is slow to wake threads,
// that can take milliseconds. Our own pool never waits for an absent thread, so it then takes over for a while.
class Stalls {
public:
    using Clock = std::chrono::steady_clock;

    bool is_recent() const { return Clock::now() < until_; }

    void note(Clock::duration worked, Clock::duration waited) {
        const bool stalled = waited > worked + 1ms;
        rest_ = stalled ? std::clamp<Clock::duration>(4 * rest_, 50ms, 2s) : rest_ - rest_ / 8;
        if (stalled) until_ = Clock::now() + rest_;
    }

private:
    Clock::duration rest_{0};
    Clock::time_point until_;
};

thread_local Stalls stalls;

// A child has no workers, and GNU's runtime would wait for its own for ever, unless they ended before the fork.
void before_fork() {
    constexpr int soft = 1;
    if (const OpenMp* const openmp = lender; openmp && openmp->pause && std::exchange(has_borrowed, false))
        openmp->pause(soft);
}

[[maybe_unused]] const int fork_handler =
    pthread_atfork(before_fork, nullptr, [] { pool = new Pool, lender = nullptr, is_forked = true; });

}  // namespace

bool borrow_threads(const char* library) {
    void* const handle = is_forked ? nullptr : dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    if (!handle) return false;
    OpenMp found;
    const auto find = [&](auto& function, const char* name) {
        return (function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(handle, name))) != nullptr;
    };
    find(found.pause, "omp_pause_resource_all");
    if (!find(found.parallel, "GOMP_parallel") || !find(found.most_threads, "omp_get_max_threads") ||
        !find(found.thread_number, "omp_get_thread_num"))
        return false;
    lender = new OpenMp(found);
    return true;
}

Team::Team(int size, bool is_size_chosen, bool (*interrupted)(void*), void* context)
    : size_(size), interrupted_(interrupted), context_(context) {
    const OpenMp* const openmp = size > 1 ? lender.load() : nullptr;
    const int theirs = openmp ? openmp->most_threads() : 0;
    if (theirs >= size || (theirs > 1 && !is_size_chosen)) borrowed_ = theirs, size_ = std::min(size, theirs);
}

bool Team::should_stop() {
    if (Clock::now() - last_asked_ < poll_interval) return false;
    const bool stop = interrupted_(context_);
    last_asked_ = Clock::now();
    return stop;
}

bool Team::run(Index count, void (*call)(const void*, Index), const void* closure) {
    Pool& workers = *pool;
    const int helpers = int(std::min<Index>(size_, count)) - 1;
    Job job(call, closure, count, helpers + 1);
    if (const OpenMp* const openmp = helpers > 0 && borrowed_ && !stalls.is_recent() ? lender.load() : nullptr) {
        bool finished = true;
        has_borrowed = true;
        const auto start = Clock::now();
        Clock::duration worked{0};
        openmp->run(borrowed_, [&](int seat) {
            if (seat > 0 && seat <= helpers) job.work(seat, [] { return false; });
            if (seat > 0) return;
            const auto begun = Clock::now();
            finished = job.work(0, [this] { return should_stop(); });
            worked = Clock::now() - begun;
        });
        stalls.note(worked, Clock::now() - start - worked);
        return finished;
    }
    const bool shared = helpers > 0 && workers.try_start(job, helpers);
    const bool finished = job.work(0, [this] { return should_stop(); });
    if (shared) workers.finish();
    return finished;
}

}  // namespace anygemm
