// A call's work, as steps that Python has prepared. Addresses and sizes are trusted: Python has checked them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/complex.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <complex>
#include <cstdint>
#include <vector>

namespace anygemm {

namespace nb = nanobind;

using Pointer = std::uintptr_t;
using Scalar = std::complex<double>;
// One of a run's pointers, or -1 for none, and what is added to it.
using Place = std::pair<int, std::intptr_t>;

// All that changes from one run to the next.
struct Run {
    const Pointer* pointers;
    std::size_t pointer_count;
    Scalar scalars[2];
    Pointer stream;
    std::int64_t rows;
    bool holds_gil = true;

    Pointer at(Place place) const { return (place.first < 0 ? 0 : pointers[place.first]) + place.second; }
};

// Threads may share a step. It is entered with the GIL.
struct Step {
    virtual ~Step() = default;
    virtual void run(const Run& run) const = 0;
};

// The last driver function that mattered, and its status.
using Outcome = std::pair<const char*, int>;

// A step that, once loaded, can also be launched by a thread that Python does not know.
struct GpuStep : Step {
    virtual void load() const = 0;
    virtual Outcome launch(const Run& run) const = 0;
};

// Steps, in order.
class Runner {
public:
    explicit Runner(const nb::list& steps) : owner_(steps) {
        for (nb::handle step : owner_) steps_.push_back(nb::cast<const Step*>(step));
    }

    void run(const Run& run) const {
        for (const Step* step : steps_) step->run(run);
    }

private:
    nb::tuple owner_;
    std::vector<const Step*> steps_;
};

void bind_steps(nb::module_& module);
void bind_launches(nb::module_& module);
void bind_views(nb::module_& module);
void bind_residues(nb::module_& module);
void bind_calls(nb::module_& module);
void bind_xla(nb::module_& module);
void bind_search(nb::module_& module);
void bind_cpu(nb::module_& module);

}  // namespace anygemm
