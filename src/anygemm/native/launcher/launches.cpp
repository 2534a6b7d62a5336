// A GPU launch: its parameter block is packed once, and a run writes only what has changed.
// The driver's functions arrive as addresses, so that no CUDA header or library is needed to build this.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <optional>
#include <string>

#include "gil.h"
#include "steps.h"

namespace anygemm {
namespace {

using namespace nb::literals;
using std::int64_t, std::uint32_t, std::uint64_t;

constexpr std::size_t most_parameter_bytes = 32 << 10;

// ---- The driver

// `CUlaunchAttribute` and `CUlaunchConfig`.
struct Attribute {
    int id;
    alignas(8) int value[16];
};

struct Configuration {
    unsigned blocks[3], threads[3], shared_bytes;
    Pointer stream;
    const Attribute* attributes;
    unsigned attribute_count;
};

struct Gpu {
    int (*get_context)(Pointer*);
    int (*push_context)(Pointer);
    int (*pop_context)(Pointer*);
    int (*encode_map)(void* map, int type, uint32_t rank, Pointer address, const uint64_t* sizes,
                      const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int interleave, int swizzle,
                      int promotion, int fill);
    int (*launch)(const Configuration*, Pointer function, void** parameters, void** extra);
    Pointer context;
    std::optional<int> attribute;  // One that every launch turns on.
    nb::callable fail;             // Raises the error of a function's name and status.
};

// `load` waits for the compiler, and returns the function's handle and its GPU.
struct LoadedKernel {
    nb::callable load;
    std::atomic<Pointer> function{0};
    std::optional<Gpu> gpu;
    nb::ft_mutex storing;

    explicit LoadedKernel(nb::callable load) : load(std::move(load)) {}

    void ensure_loaded() {
        if (function) return;
        const auto [handle, device] = nb::cast<std::pair<Pointer, Gpu>>(load());
        const nb::ft_lock_guard lock(storing);
        if (!function) gpu = device, function = handle;  // Another thread may be launching it by now.
    }
};

// ---- What depends on the number of rows

enum class Operation { number, rows, add, multiply, divide, smaller, larger };

// In postfix order. Division rounds down.
using Formula = std::vector<std::pair<Operation, int64_t>>;
constexpr std::size_t most_terms = 64;

int64_t evaluate(const Formula& formula, int64_t rows) {
    int64_t stack[most_terms], *top = stack;
    for (const auto& [operation, number] : formula) {
        if (operation == Operation::number || operation == Operation::rows) {
            *top++ = operation == Operation::rows ? rows : number;
            continue;
        }
        const int64_t right = *--top;
        int64_t& left = top[-1];
        switch (operation) {
            case Operation::add: left += right; break;
            case Operation::multiply: left *= right; break;
            case Operation::divide: left = left / right - (left % right < 0); break;
            case Operation::smaller: left = std::min(left, right); break;
            default: left = std::max(left, right);
        }
    }
    return stack[0];
}

// ---- The launch

struct TensorMap {
    Place place;
    std::array<Formula, 3> sizes;
    std::array<uint64_t, 2> strides;
    std::array<Formula, 2> box;
    int swizzle, promotion;

    // Allocators hand out the same addresses again and again, so the last encoding is kept, if a GIL guards it.
    mutable std::pair<Pointer, int64_t> encoded_for{0, -1};
    mutable std::array<char, 128> encoded{};

    int encode(const Gpu& gpu, const Run& run, char* map) const {
        const std::pair wanted{run.at(place), run.rows};
        if (run.holds_gil && wanted == encoded_for) return std::copy(encoded.begin(), encoded.end(), map), 0;
        const auto value = [&](const Formula& formula) { return uint64_t(evaluate(formula, run.rows)); };
        const uint64_t extents[] = {value(sizes[0]), value(sizes[1]), value(sizes[2])};
        const uint32_t box_sizes[] = {uint32_t(value(box[0])), uint32_t(value(box[1])), 1}, steps[] = {1, 1, 1};
        // The zeros mean bytes, no interleaving, and zeros past the edges.
        const int status = gpu.encode_map(map, 0, 3, wanted.first, extents, strides.data(), box_sizes, steps, 0,
                                          swizzle, promotion, 0);
#if !defined(Py_GIL_DISABLED)
        if (run.holds_gil && !status) encoded_for = wanted, std::copy_n(map, encoded.size(), encoded.begin());
#endif
        return status;
    }
};

// Each entry starts with an offset into the parameter block.
template <class Value>
using Holes = std::vector<std::pair<std::size_t, Value>>;

struct Launch : GpuStep {
    nb::object owner;
    LoadedKernel* kernel;
    std::string block;
    Holes<Place> addresses;
    Holes<int> scalars;
    Holes<Formula> counts;
    Holes<TensorMap> maps;
    Formula blocks;
    std::array<unsigned, 2> threads;
    unsigned shared_bytes;

    void load() const override { kernel->ensure_loaded(); }

    void run(const Run& run) const override {
        kernel->ensure_loaded();
        const auto [function, status] = Launch::launch(run);
        if (status) kernel->gpu->fail(function, status);
    }

    Outcome launch(const Run& run) const override {
        alignas(128) char parameters[most_parameter_bytes];
        std::memcpy(parameters, block.data(), block.size());
        const auto write = [&](std::size_t at, auto value) { std::memcpy(parameters + at, &value, sizeof value); };
        for (const auto& [at, place] : addresses) write(at, run.at(place));
        for (const auto& [at, number] : scalars) write(at, run.scalars[number]);
        for (const auto& [at, formula] : counts) write(at, evaluate(formula, run.rows));
        return submit(*kernel->gpu, run, parameters);
    }

    Outcome submit(const Gpu& gpu, const Run& run, char* parameters) const {
        Pointer current;
        if (const int status = gpu.get_context(&current)) return {"cuCtxGetCurrent", status};
        if (current == gpu.context) return submit_in_context(gpu, run, parameters);
        if (const int status = gpu.push_context(gpu.context)) return {"cuCtxPushCurrent", status};
        const Outcome outcome = submit_in_context(gpu, run, parameters);
        gpu.pop_context(&current);
        return outcome;
    }

    Outcome submit_in_context(const Gpu& gpu, const Run& run, char* parameters) const {
        for (const auto& [at, map] : maps) {
            if (const int status = map.encode(gpu, run, parameters + at)) return {"cuTensorMapEncodeTiled", status};
        }
        const Attribute attribute{gpu.attribute.value_or(0), {1}};
        const Configuration configuration{{unsigned(evaluate(blocks, run.rows)), 1, 1},
                                          {threads[0], threads[1], 1},
                                          shared_bytes,
                                          run.stream,
                                          &attribute,
                                          gpu.attribute.has_value()};
        void* arguments[] = {parameters};
        // A launch blocks while the driver's queue is full, and what it waits for may need the GIL.
        PyThreadState* const state = run.holds_gil ? PyEval_SaveThread() : nullptr;
        const int status = gpu.launch(&configuration, kernel->function, arguments, nullptr);
        if (state) take_gil(state);
        return {"cuLaunchKernelEx", status};
    }
};

template <class Function>
void set(Function& function, Pointer address) {
    function = reinterpret_cast<Function>(address);
}

}  // namespace

void bind_launches(nb::module_& module) {
    module.attr("MOST_PARAMETER_BYTES") = most_parameter_bytes;
    module.attr("MOST_TERMS") = most_terms;
    nb::enum_<Operation>(module, "Operation")
        .value("number", Operation::number)
        .value("rows", Operation::rows)
        .value("add", Operation::add)
        .value("multiply", Operation::multiply)
        .value("divide", Operation::divide)
        .value("smaller", Operation::smaller)
        .value("larger", Operation::larger);
    nb::class_<Gpu>(module, "Gpu")
        .def(
            "__init__",
            [](Gpu* self, Pointer get_context, Pointer push_context, Pointer pop_context, Pointer encode_map,
               Pointer launch, Pointer context, std::optional<int> attribute, nb::callable fail) {
                new (self) Gpu{{}, {}, {}, {}, {}, context, attribute, std::move(fail)};
                set(self->get_context, get_context), set(self->push_context, push_context);
                set(self->pop_context, pop_context), set(self->encode_map, encode_map), set(self->launch, launch);
            },
            nb::kw_only(), "get_context"_a, "push_context"_a, "pop_context"_a, "encode_map"_a, "launch"_a, "context"_a,
            "attribute"_a.none(), "fail"_a);
    nb::class_<LoadedKernel>(module, "LoadedKernel").def(nb::init<nb::callable>());
    nb::class_<TensorMap>(module, "TensorMap")
        .def(nb::init<Place, std::array<Formula, 3>, std::array<uint64_t, 2>, std::array<Formula, 2>, int, int>(),
             nb::kw_only(), "place"_a, "sizes"_a, "strides"_a, "box"_a, "swizzle"_a, "promotion"_a);
    nb::class_<Launch, GpuStep>(module, "Launch")
        .def(
            "__init__",
            [](Launch* self, nb::object kernel, nb::bytes block, Holes<Place> addresses, Holes<int> scalars,
               Holes<Formula> counts, Holes<TensorMap> maps, Formula blocks, std::array<unsigned, 2> threads,
               unsigned shared_bytes) {
                LoadedKernel* const loaded = nb::cast<LoadedKernel*>(kernel);
                new (self) Launch;
                self->owner = kernel, self->kernel = loaded, self->block.assign(block.c_str(), block.size());
                self->addresses = std::move(addresses), self->scalars = std::move(scalars);
                self->counts = std::move(counts), self->maps = std::move(maps), self->blocks = std::move(blocks);
                self->threads = threads, self->shared_bytes = shared_bytes;
            },
            nb::kw_only(), "kernel"_a, "block"_a, "addresses"_a, "scalars"_a, "counts"_a, "maps"_a, "blocks"_a,
            "threads"_a, "shared_bytes"_a);
}

}  // namespace anygemm
