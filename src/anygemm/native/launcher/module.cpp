// The module, and the step that belongs to no device.
#include "steps.h"

namespace anygemm {
namespace {

// Work that is written in Python, such as a product through BLAS.
struct PythonStep : Step {
    nb::callable function;

    explicit PythonStep(nb::callable function) : function(std::move(function)) {}

    void run(const Run& run) const override {
        const auto number = [](Scalar value) { return value.imag() == 0 ? nb::cast(value.real()) : nb::cast(value); };
        const std::vector<Pointer> pointers(run.pointers, run.pointers + run.pointer_count);
        function(pointers, number(run.scalars[0]), number(run.scalars[1]));
    }
};

}  // namespace

void bind_steps(nb::module_& module) {
    nb::class_<Step>(module, "Step");
    nb::class_<GpuStep, Step>(module, "GpuStep");
    nb::class_<PythonStep, Step>(module, "PythonStep").def(nb::init<nb::callable>());
    nb::class_<Runner>(module, "Runner")
        .def(nb::init<nb::list>())
        .def("run",
             [](const Runner& self, const std::vector<Pointer>& pointers, Scalar first, Scalar second, Pointer stream,
                std::int64_t rows) { self.run({pointers.data(), pointers.size(), {first, second}, stream, rows}); });
}

}  // namespace anygemm

NB_MODULE(_native, module) {
    nanobind::set_leak_warnings(false);  // Cached calls live until the process ends.
    anygemm::bind_steps(module);
    anygemm::bind_launches(module);
    anygemm::bind_views(module);
    anygemm::bind_calls(module);
    anygemm::bind_xla(module);
    anygemm::bind_cpu(module);
    anygemm::bind_residues(module);
}
