// The Python bindings of the CPU kernels. Addresses and sizes are trusted: the Python side has checked them.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <atomic>

#include "../../native/launcher/gil.h"
#include "../../native/launcher/steps.h"
#include "convert.h"
#include "dispatch.h"
#include "nest.h"
#include "small.h"

namespace anygemm {
namespace {

using namespace nb::literals;

constexpr Index elements_per_task = 1 << 16;

std::atomic<int> most_threads = 1;  // The caller's setting, which a prepared step reads as it runs.
std::atomic<bool> is_count_chosen = false;

template <class T = Byte>
T* pointer(Pointer address) {
    return reinterpret_cast<T*>(address);
}

bool signal_raised(void* state) {
    take_gil(static_cast<PyThreadState*>(state));
    const bool raised = PyErr_CheckSignals() != 0;
    PyEval_SaveThread();
    return raised;
}

// Runs `work` without the GIL, and raises what a signal handler raised meanwhile.
template <class Work>
void run_released(int threads, const Work& work) {
    threads = std::min<int>(threads, most_threads);
    PyThreadState* const state = PyEval_SaveThread();
    Team team(threads, is_count_chosen, signal_raised, state);
    const bool finished = work(team);
    take_gil(state);
    if (!finished) throw nb::python_error();
}

template <class Work>
void for_row_blocks(Index rows, Index columns, const Work& work) {
    const Index step = divide_up(elements_per_task, std::max<Index>(columns, 1));
    run_released(most_threads, [&](Team& team) {
        return team.for_each(divide_up(rows, step),
                             [&](Index task) { work(task * step, std::min(step, rows - task * step)); });
    });
}

// The loop nest over some pieces of a result.
struct NestStep : Step {
    Nest nest;
    nb::bytes pieces;
    Place a, b, out, c, bias, workspace;
    std::array<std::array<Place, part_count>, 2> scales;
    std::optional<Search> search;
    int threads;

    void run(const Run& run) const override {
        const auto at = [&](Place place) { return pointer(run.at(place)); };
        Arguments call{at(a), at(b), at(out), at(c), at(bias), at(workspace), run.scalars[0], run.scalars[1], {}, {}};
        for (int side = 0; side < 2; ++side)
            std::transform(scales[side].begin(), scales[side].end(), call.scales[side].begin(), at);
        call.search = search ? &*search : nullptr;
        const auto* const first = static_cast<const Piece*>(pieces.data());
        const Index count = pieces.size() / sizeof(Piece);
        run_released(threads, [&](Team& team) { return nest.run(first, count, call, team); });
    }
};

// Work on the arrays in some slots.
template <class Job, std::size_t Count>
struct SlotStep : Step {
    Job job;
    std::array<Place, Count> places;
    int threads;

    SlotStep(const Job& job, std::array<Place, Count> places, int threads)
        : job(job), places(places), threads(threads) {}

    void run(const Run& run) const override {
        std::array<Byte*, Count> addresses;
        std::transform(places.begin(), places.end(), addresses.begin(),
                       [&](Place place) { return pointer(run.at(place)); });
        run_released(threads, [&](Team& team) {
            if constexpr (std::is_same_v<Job, SmallProducts>)
                return job.run(addresses, run.scalars[0], run.scalars[1], team);
            else
                return job.run(addresses, team);
        });
    }
};

template <std::size_t Count, class Job>
void bind_step(nb::class_<Job> job, nb::module_& module, const char* name) {
    nb::class_<SlotStep<Job, Count>, Step>(module, name);
    job.def("step", [](const Job& self, std::array<Place, Count> places, int threads) {
        return SlotStep<Job, Count>(self, places, threads);
    });
}

template <std::size_t Arrays>
using Axes = std::vector<typename Batch<Arrays>::BatchAxis>;

void bind_passes(nb::module_& module) {
    module.attr("SMALL_BYTES") = small_bytes;
    bind_step<5>(
        nb::class_<SmallProducts>(module, "SmallProducts")
            .def(
                "__init__",
                [](SmallProducts* self, Kernel kernel, Matrix a, Matrix b, Epilogue epilogue, Number sum, Index m,
                   Index n, Index k, std::array<bool, 3> own_format, Axes<5> batch, Index products_per_task) {
                    new (self)
                        SmallProducts{kernel, a, b, epilogue, sum, m, n, k, own_format, {batch}, products_per_task};
                },
                nb::kw_only(), "kernel"_a, "a"_a, "b"_a, "epilogue"_a, "sum"_a, "m"_a, "n"_a, "k"_a, "own_format"_a,
                "batch"_a, "products_per_task"_a),
        module, "SmallStep");
    bind_step<3>(
        nb::class_<Quantizer>(module, "Quantizer")
            .def(
                "__init__",
                [](Quantizer* self, Matrix source, Index columns, Index group, float span, bool is_microscaled,
                   Axes<3> rows) { new (self) Quantizer{source, columns, group, span, is_microscaled, {rows}}; },
                nb::kw_only(), "source"_a, "columns"_a, "group"_a, "span"_a, "is_microscaled"_a, "rows"_a),
        module, "QuantizingStep");
    bind_step<2 + part_count>(nb::class_<Conversion>(module, "Conversion")
                                  .def(
                                      "__init__",
                                      [](Conversion* self, ScaledMatrix source, Matrix target, Number number,
                                         std::array<Index, 4> block, Axes<2 + part_count> batch) {
                                          new (self) Conversion{source,   target,   number,   block[0],
                                                                block[1], block[2], block[3], {batch}};
                                      },
                                      nb::kw_only(), "source"_a, "target"_a, "number"_a, "block"_a, "batch"_a),
                              module, "ConvertingStep");
}

void bind_enums(nb::module_& module) {
    nb::enum_<Number>(module, "Number")
        .value("bits", Number::bits)
        .value("nibbles", Number::nibbles)
        .value("byte", Number::byte)
        .value("int16", Number::int16)
        .value("int32", Number::int32)
        .value("int64", Number::int64)
        .value("uint64", Number::uint64)
        .value("bfloat16", Number::bfloat16)
        .value("float32", Number::float32)
        .value("float64", Number::float64)
        .value("complex64", Number::complex64)
        .value("complex128", Number::complex128);
    nb::enum_<Coding>(module, "Coding")
        .value("table", Coding::table)
        .value("int8", Coding::int8)
        .value("uint8", Coding::uint8)
        .value("int16", Coding::int16)
        .value("uint16", Coding::uint16)
        .value("int32", Coding::int32)
        .value("uint32", Coding::uint32)
        .value("int64", Coding::int64)
        .value("uint64", Coding::uint64)
        .value("float16", Coding::float16)
        .value("bfloat16", Coding::bfloat16)
        .value("tf32", Coding::tf32)
        .value("float32", Coding::float32)
        .value("float64", Coding::float64)
        .value("complex64", Coding::complex64)
        .value("complex128", Coding::complex128);
    nb::enum_<Packing>(module, "Packing")
        .value("none", Packing::none)
        .value("along_rows", Packing::along_rows)
        .value("along_columns", Packing::along_columns);
    nb::enum_<Activation>(module, "Activation")
        .value("none", Activation::none)
        .value("relu", Activation::relu)
        .value("gelu", Activation::gelu)
        .value("silu", Activation::silu);
    nb::enum_<Access>(module, "Access")
        .value("packed", Access::packed)
        .value("in_place", Access::in_place)
        .value("scaled", Access::scaled)
        .value("gathered", Access::gathered);
    nb::enum_<Axis>(module, "Axis").value("none", Axis::none).value("rows", Axis::rows).value("columns", Axis::columns);
}

void bind_kernels(nb::module_& module) {
    nb::class_<Kernel>(module, "Kernel")
        .def_ro("instruction", &Kernel::instruction)
        .def_ro("number", &Kernel::number)
        .def_ro("rows", &Kernel::rows)
        .def_ro("columns", &Kernel::columns)
        .def_ro("b_group", &Kernel::b_group)
        .def_ro("depth_step", &Kernel::depth_step)
        .def_ro("row_step", &Kernel::row_step)
        .def_ro("most_group", &Kernel::most_group)
        .def_ro("unsigned_a", &Kernel::unsigned_a);
    module.def("kernel_sets", [] {
        nb::dict sets;
        for (const KernelSet* set : usable_kernel_sets()) {
            nb::dict kernels;
            for (std::size_t i = 0; i < set->count; ++i)
                kernels[set->kernels[i].name] = nb::cast(set->kernels[i], nb::rv_policy::copy);
            sets[set->name] = kernels;
        }
        return sets;
    });
    module.def("use_row_kernels", use_row_kernels);
    module.def("size_of", size_of);
    module.def("elements_in", elements_in);
}

void bind_matrix(nb::module_& module) {
    nb::class_<Matrix>(module, "Matrix")
        .def(
            "__init__",
            [](Matrix* self, Index row_stride, Index column_stride, Coding coding, int bits, int slot_bytes,
               Packing packing, bool big_bit_order, Pointer floats, Pointer integers, Pointer codes, Pointer limits) {
                new (self) Matrix{nullptr,
                                  row_stride,
                                  column_stride,
                                  coding,
                                  bits,
                                  slot_bytes,
                                  packing,
                                  big_bit_order,
                                  pointer<float>(floats),
                                  pointer<std::int8_t>(integers),
                                  pointer(codes),
                                  pointer<std::int64_t>(limits)};
            },
            nb::kw_only(), "row_stride"_a, "column_stride"_a, "coding"_a, "bits"_a, "slot_bytes"_a, "packing"_a,
            "big_bit_order"_a, "floats"_a, "integers"_a, "codes"_a, "limits"_a);
    using Optional = std::optional<Matrix>;
    nb::class_<Blocks>(module, "Blocks").def(nb::init<Index, Index>());
    nb::class_<Scales>(module, "Scales")
        .def(nb::init<Optional, Optional, Optional, Optional, Optional, Axis, Blocks, Blocks, bool>(), nb::kw_only(),
             "scale"_a.none(), "zero"_a.none(), "global_scale"_a.none(), "group_index"_a.none(), "offset"_a.none(),
             "group_axis"_a, "down"_a, "across"_a, "needs_float64"_a);
    nb::class_<ScaledMatrix>(module, "ScaledMatrix")
        .def(nb::init<Matrix, std::optional<Scales>>(), "codes"_a, "scales"_a.none());
}

void bind_epilogue(nb::module_& module) {
    nb::class_<Epilogue>(module, "Epilogue")
        .def(
            "__init__",
            [](Epilogue* self, Matrix out, std::optional<Matrix> c, std::optional<Matrix> bias, bool c_is_factor,
               bool has_alpha, Activation activation, bool bypass_cache, std::optional<Scales> a_scales,
               std::optional<Scales> b_scales) {
                new (self) Epilogue{
                    out, c, bias, c_is_factor, has_alpha, activation, bypass_cache, {a_scales, b_scales}, {}, {}};
            },
            nb::kw_only(), "out"_a, "c"_a.none(), "bias"_a.none(), "c_is_factor"_a, "has_alpha"_a, "activation"_a,
            "bypass_cache"_a, "a_scales"_a.none(), "b_scales"_a.none())
        .def("apply", [](const Epilogue& self, Pointer sums, Number number, std::array<Index, 4> block,
                         std::array<Pointer, 3> out_c_bias, Scalar alpha, Scalar beta) {
            const Epilogue epilogue =
                self.at(pointer(out_c_bias[0]), pointer(out_c_bias[1]), pointer(out_c_bias[2]), alpha, beta);
            const Index row = block[0], column = block[2], columns = block[3];
            for_row_blocks(block[1], columns, [&](Index first, Index count) {
                epilogue.apply({pointer(sums) + first * columns * size_of(number), number, columns, row + first, count,
                                column, columns});
            });
        });
}

void bind_nest(nb::module_& module) {
    module.attr("SUMS_BYTES") = sums_bytes;
    module.attr("GATHER_BYTES") = gather_bytes;
    module.attr("MOST_TERMS_AT_ONCE") = most_terms;
    nb::class_<Operand>(module, "Operand")
        .def(nb::init<ScaledMatrix, int, bool, std::int64_t, Index, Index, Index, Index>(), nb::kw_only(), "matrix"_a,
             "position"_a, "flip"_a, "sum_factor"_a, "offset"_a, "slots"_a, "slot_bytes"_a, "panel_bytes"_a);
    nb::class_<Nest>(module, "Nest")
        .def(nb::init<Kernel, Operand, Operand, Epilogue, Index, Index, Index, int, Access, bool, Number, Number, bool,
                      std::int64_t, std::int64_t, Index, Index, Index, Index, bool, Index, Index, bool>(),
             nb::kw_only(), "kernel"_a, "a"_a, "b"_a, "epilogue"_a, "k"_a, "depth"_a, "group"_a, "sign"_a, "access"_a,
             "across"_a, "weights"_a, "sum"_a, "widens"_a, "scale"_a, "constant"_a, "block_rows"_a, "strip_columns"_a,
             "depth_block"_a, "task_columns"_a, "keeps_b"_a, "tasks_per_thread"_a, "pieces_per_round"_a, "mirrors"_a);
    nb::class_<NestStep, Step>(module, "NestStep")
        .def(
            "__init__",
            [](NestStep* self, const Nest& nest, nb::bytes pieces, Place a, Place b, Place out, Place c, Place bias,
               Place workspace, std::array<std::array<Place, part_count>, 2> scales, std::optional<Search> search,
               int threads) {
                new (self) NestStep;
                self->nest = nest, self->pieces = pieces, self->scales = scales;
                self->a = a, self->b = b, self->out = out, self->c = c, self->bias = bias, self->workspace = workspace;
                self->search = search, self->threads = threads;
            },
            nb::kw_only(), "nest"_a, "pieces"_a, "a"_a, "b"_a, "out"_a, "c"_a, "bias"_a, "workspace"_a, "scales"_a,
            "search"_a.none(), "threads"_a);
}

}  // namespace

void with_team(int threads, const std::function<bool(Team&)>& work) { run_released(threads, work); }

void bind_cpu(nb::module_& module) {
    module.def("limit_threads", [](int count, bool is_chosen) { most_threads = count, is_count_chosen = is_chosen; });
    module.def("borrow_threads", borrow_threads);
    bind_enums(module);
    bind_kernels(module);
    bind_matrix(module);
    bind_epilogue(module);
    bind_search(module);
    bind_nest(module);
    bind_passes(module);
}

}  // namespace anygemm
