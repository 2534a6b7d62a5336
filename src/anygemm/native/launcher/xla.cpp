// What XLA calls. Its one attribute is the key of a job, which Python added while it lowered the computation.
#include "xla.h"

#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <unordered_map>

#include "steps.h"

namespace anygemm {
namespace {

using std::int64_t;

constexpr int most_buffers = 64;
constexpr Pointer alignment = 16;

struct Stage {
    const GpuStep* step;
    Scalar scalars[2];
};

// Its pointers are those of the arguments, and then of the results.
struct Job {
    nb::handle on_host;  // A function of the pointers.
    std::vector<std::pair<int, std::vector<Stage>>> on_gpus;
};

// A compiled computation may run at any time, so neither a job nor anything that it refers to is ever freed.
struct Jobs {
    std::shared_mutex changing;
    std::unordered_map<int64_t, Job> by_key;

    void add(int64_t key, Job job) {
        const std::unique_lock lock(changing);
        by_key.emplace(key, std::move(job));
    }

    const Job* find(int64_t key) {
        const std::shared_lock lock(changing);
        const auto found = by_key.find(key);
        return found == by_key.end() ? nullptr : &found->second;
    }
};

Jobs& jobs = *new Jobs;

// XLA's threads outlive the interpreter, and must not ask for its GIL once that has begun to exit.
std::shared_mutex& in_python = *new std::shared_mutex;
std::atomic<bool> is_exiting = false;

xla::Error* failure(const xla::Frame& frame, const std::string& cause) {
    const std::string message = "anygemm: " + cause;
    xla::NewError error{{sizeof error, nullptr}, message.c_str(), xla::internal_error};
    return frame.api->new_error(&error);
}

// XLA's threads flush subnormal numbers to zero, which the contract does not.
struct DefaultArithmetic {
    std::fenv_t saved;

    DefaultArithmetic() { std::fegetenv(&saved), std::fesetenv(FE_DFL_ENV); }
    ~DefaultArithmetic() { std::fesetenv(&saved); }
};

xla::Error* run_on_host(const xla::Frame& frame, const Job& job, const std::vector<Pointer>& pointers) {
    const std::shared_lock lock(in_python);
    if (is_exiting) return failure(frame, "Python is exiting");
    const DefaultArithmetic arithmetic;
    const nb::gil_scoped_acquire gil;
    try {
        job.on_host(pointers);
    } catch (const nb::python_error& error) {
        const nb::str name(nb::handle(error.type().attr("__name__"))), text(error.value());
        return failure(frame, std::string(name.c_str()) + ": " + text.c_str());
    }
    return nullptr;
}

xla::Error* run_on_gpu(const xla::Frame& frame, const Job& job, const Pointer* pointers, std::size_t count) {
    if (std::any_of(pointers, pointers + count, [](Pointer each) { return each % alignment; }))
        return failure(frame, "XLA passed a buffer that is not aligned to 16 bytes");
    auto gpu = job.on_gpus.begin();
    if (job.on_gpus.size() > 1) {
        xla::Query<std::int32_t> device{{sizeof device, nullptr}, frame.context, 0};
        if (xla::Error* const error = frame.api->get_device(&device)) return error;
        gpu = std::find_if(gpu, job.on_gpus.end(), [&](const auto& each) { return each.first == device.value; });
    }
    if (gpu == job.on_gpus.end()) return failure(frame, "this GPU is not one of jax.local_devices()");
    xla::Query<Pointer> stream{{sizeof stream, nullptr}, frame.context, 0};
    if (xla::Error* const error = frame.api->get_stream(&stream)) return error;
    for (const auto& [step, scalars] : gpu->second) {
        const auto [function, status] =
            step->launch({pointers, count, {scalars[0], scalars[1]}, stream.value, 0, false});
        if (status) return failure(frame, std::string(function) + " failed with CUDA error " + std::to_string(status));
    }
    return nullptr;
}

xla::Error* execute(const xla::Frame& frame) {
    const Job* const job = frame.attributes.count == 1 ? jobs.find(*frame.attributes.items[0]->value) : nullptr;
    if (!job) return failure(frame, "this call was traced in another process; trace the function in this one");
    if (frame.arguments.count + frame.results.count > most_buffers) return failure(frame, "too many arrays");
    Pointer pointers[most_buffers];
    std::size_t count = 0;
    for (const xla::Arrays* arrays : {&frame.arguments, &frame.results}) {
        for (int64_t i = 0; i < arrays->count; ++i) pointers[count++] = arrays->items[i]->data;
    }
    return job->on_host ? run_on_host(frame, *job, {pointers, pointers + count})
                        : run_on_gpu(frame, *job, pointers, count);
}

xla::Error* handle(xla::Frame* frame) {
    if (const xla::Extension* const asked = frame->header.extension; asked && asked->type == xla::metadata_extension) {
        xla::Metadata& metadata = *asked->metadata;
        metadata.version = {{sizeof(xla::Version), nullptr}, xla::major_version, xla::minor_version};
        metadata.traits = xla::fits_command_buffers;  // On a GPU, a job is only launches on the stream.
        metadata.state_type = 0;
        return nullptr;
    }
    if (frame->stage != xla::execute_stage) return failure(*frame, "XLA called it at a stage that it does not have");
    try {
        return execute(*frame);
    } catch (const std::exception& error) {
        return failure(*frame, error.what());
    }
}

using Launches = std::vector<std::tuple<nb::object, Scalar, Scalar>>;

void add_gpu_job(int64_t key, const std::vector<std::pair<int, Launches>>& launches_by_device) {
    Job job;
    for (const auto& [device, launches] : launches_by_device) {
        std::vector<Stage> stages;
        for (const auto& [object, first, second] : launches) {
            const auto* const step = nb::cast<const GpuStep*>(object);
            step->load();
            object.inc_ref();
            stages.push_back({step, {first, second}});
        }
        job.on_gpus.emplace_back(device, std::move(stages));
    }
    jobs.add(key, std::move(job));
}

}  // namespace

void bind_xla(nb::module_& module) {
    module.attr("XLA_HANDLER") = nb::capsule(reinterpret_cast<void*>(handle));
    module.def("add_host_job", [](int64_t key, nb::callable function) { jobs.add(key, {function.release(), {}}); });
    module.def("add_gpu_job", add_gpu_job);
    module.def("end_host_jobs", [] {
        is_exiting = true;
        const nb::gil_scoped_release released;
        const std::unique_lock lock(in_python);
    });
}

}  // namespace anygemm
