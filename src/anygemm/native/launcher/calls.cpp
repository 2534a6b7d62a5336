// A repeated call, from its arguments to its launches. Whatever is not exactly as before goes back to Python.
#include <nanobind/stl/optional.h>

#include <memory>
#include <optional>

#include "dlpack.h"
#include "signature.h"

namespace anygemm {
namespace {

using namespace nb::literals;
using std::int64_t;

constexpr int most_allocations = 8;

// A library's quicker way to a new array, which cannot be told the device.
struct Shortcut {
    nb::callable allocate;  // Takes the sizes, the strides in items, and `type`.
    nb::object type;
    nb::object current_device;  // None on the host.
    int device;

    bool is_open() const { return current_device.is_none() || nb::cast<int>(current_device()) == device; }

    PyObject* make(PyObject* const* sizes, int rank) const {
        const nb::object shape = nb::steal(PyTuple_New(rank)), strides = nb::steal(PyTuple_New(rank));
        if (!shape || !strides) return nullptr;
        int64_t stride = 1;
        for (int axis = rank - 1; axis >= 0; --axis) {
            PyTuple_SET_ITEM(shape.ptr(), axis, Py_NewRef(sizes[axis]));
            PyTuple_SET_ITEM(strides.ptr(), axis, nb::int_(stride).release().ptr());
            stride *= nb::cast<int64_t>(nb::handle(sizes[axis]));
        }
        PyObject* const arguments[] = {shape.ptr(), strides.ptr(), type.ptr()};
        return PyObject_Vectorcall(allocate.ptr(), arguments, 3, nullptr);
    }
};

struct Allocation {
    nb::callable allocate;  // Takes the sizes, one argument each.
    nb::tuple sizes;
    bool after_rows;    // The leading sizes of the call's first argument come before `sizes`.
    Pointer alignment;  // If not 0, the array has room to start on a multiple of this.
    std::optional<Shortcut> shortcut;

    // Null if it failed, which Python will explain.
    nb::object make(const View& lead, Pointer& pointer) const {
        nb::object rows[most_rank];
        PyObject* arguments[2 * most_rank];
        int count = 0;
        for (; after_rows && count < lead.rank - 1; ++count)
            arguments[count] = (rows[count] = nb::int_(lead.shape[count])).ptr();
        if (sizes.size() > most_rank) return {};
        for (nb::handle size : sizes) arguments[count++] = size.ptr();
        nb::object array = nb::steal(shortcut && shortcut->is_open()
                                         ? shortcut->make(arguments, count)
                                         : PyObject_Vectorcall(allocate.ptr(), arguments, count, nullptr));
        if (!array) {
            if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
            return PyErr_Clear(), array;
        }
        View view;
        if (!read_view(array.ptr(), view, true) || view.pointer % 16) return {};
        pointer = view.pointer + (alignment ? -view.pointer % alignment : 0);
        return array;
    }
};

// A workspace on a GPU from a library's own allocator. Nobody sees it, so it needs no Python object.
struct Scratch {
    struct Release {
        void operator()(DlOwned* owned) const { owned->release(owned); }
    };
    using Memory = std::unique_ptr<DlOwned, Release>;

    const DlExchange* exchange;
    int64_t bytes;

    // Null if it failed.
    Memory make(int device) const {
        DlTensor like{nullptr, dl_cuda, device, 1, dl_unsigned, 8, 1, &bytes, nullptr, 0};
        DlOwned* owned = nullptr;
        return Memory(exchange->allocate(&like, &owned, nullptr, [](void*, const char*, const char*) {}) ? nullptr
                                                                                                         : owned);
    }
};

// The twin of `Call` in runtime/calls.py. Its pointers are those of the arguments, and then of its allocations.
struct Call {
    Runner runner;
    std::vector<Allocation> allocations;
    std::size_t results;  // The first allocations. One more, or else `scratch`, is the workspace.
    std::optional<Scratch> scratch;
    int64_t least_rows, most_rows;
    int device;
    nb::object current_stream, note_write, read_scalar, deliver;  // Each may be None.

    Scalar scalar(nb::handle value, int which) const {
        if (value.is_none()) return 1;
        return PyFloat_CheckExact(value.ptr()) ? PyFloat_AS_DOUBLE(value.ptr())
                                               : nb::cast<Scalar>(read_scalar(value, which));
    }

    nb::object run(const Signature& signature, nb::handle out, nb::handle first, nb::handle second) const {
        Pointer pointers[most_arrays + most_allocations + 1];
        Run run{pointers, 0, {scalar(first, 0), scalar(second, 1)}, 0, signature.rows()};
        for (int i = 0; i < signature.count(); ++i) pointers[run.pointer_count++] = signature.view(i).pointer;
        nb::object arrays[most_allocations];
        for (std::size_t i = 0; i < allocations.size(); ++i) {
            arrays[i] = allocations[i].make(signature.view(0), pointers[run.pointer_count++]);
            if (!arrays[i]) return nb::none();
        }
        const Scratch::Memory workspace = scratch ? scratch->make(device) : nullptr;
        if (scratch && !workspace) return nb::none();
        if (workspace) pointers[run.pointer_count++] = Pointer(workspace->tensor.data) + workspace->tensor.offset;
        if (!current_stream.is_none()) run.stream = nb::cast<Pointer>(current_stream(device));
        if (!note_write.is_none()) note_write(signature.written_array());
        runner.run(run);

        if (!results) return nb::borrow(out);
        if (results == 1 && deliver.is_none()) return arrays[0];
        nb::list made;
        for (std::size_t i = 0; i < results; ++i) made.append(arrays[i]);
        return deliver.is_none() ? nb::tuple(made) : deliver(made);
    }
};

// One kind of call, such as a product. `calls` maps an exact key to a `Call`, and an open key to a list of them.
class Path {
public:
    Path(nb::dict calls, nb::str name, int with_rows, int written)
        : calls_(std::move(calls)), name_(std::move(name)), roles_{with_rows, written} {}

    // The result, or None if the call has not been prepared.
    nb::object repeat(nb::handle options, const nb::tuple& arguments, nb::handle first, nb::handle second) const {
        Signature signature;
        if (!signature.read(arguments, roles_)) return nb::none();
        nb::object call;
        if (const nb::object ladder = find(signature.open_key(name_, options, !first.is_none()))) {
            const int64_t rows = signature.rows();
            for (Py_ssize_t i = 0; !call && i < PyList_GET_SIZE(ladder.ptr()); ++i) {
                const nb::object each = ladder[i];  // Another thread may be adding a rung.
                const Call& rung = *nb::inst_ptr<Call>(each);
                if (rung.least_rows <= rows && rows <= rung.most_rows) call = nb::borrow(each);
            }
        }
        if (!call) call = find(signature.exact_key(name_, options, !first.is_none()));
        if (!call) return nb::none();
        const nb::handle out = roles_.written < 0 ? nb::handle() : PyTuple_GET_ITEM(arguments.ptr(), roles_.written);
        return nb::inst_ptr<Call>(call)->run(signature, out, first, second);
    }

    // The exact key, the open key or None, and the pointers; or None.
    nb::object sign(nb::handle options, const nb::tuple& arguments, nb::handle first) const {
        Signature signature;
        if (!signature.read(arguments, roles_)) return nb::none();
        nb::list pointers;
        for (int i = 0; i < signature.count(); ++i) pointers.append(signature.view(i).pointer);
        const nb::object open = signature.open_key(name_, options, !first.is_none());
        return nb::make_tuple(signature.exact_key(name_, options, !first.is_none()), open ? open : nb::none(),
                              pointers);
    }

private:
    nb::object find(const nb::object& key) const {
        PyObject* found = nullptr;
#if defined(Py_GIL_DISABLED)  // Another thread could drop the entry before a borrowed one was counted.
        if (key) PyDict_GetItemRef(calls_.ptr(), key.ptr(), &found);
#else
        if (key) found = Py_XNewRef(PyDict_GetItemWithError(calls_.ptr(), key.ptr()));
#endif
        if (!found && PyErr_Occurred()) {
            if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
            PyErr_Clear();  // An unhashable option, which Python will name.
        }
        return nb::steal(found);
    }

    nb::dict calls_;
    nb::str name_;
    Roles roles_;
};

}  // namespace

void bind_calls(nb::module_& module) {
    nb::class_<Shortcut>(module, "Shortcut")
        .def(nb::init<nb::callable, nb::object, nb::object, int>(), "allocate"_a, "type"_a, "current_device"_a.none(),
             "device"_a);
    nb::class_<Allocation>(module, "Allocation")
        .def(nb::init<nb::callable, nb::tuple, bool, Pointer, std::optional<Shortcut>>(), "allocate"_a, "sizes"_a,
             nb::kw_only(), "after_rows"_a = false, "alignment"_a = 0, "shortcut"_a.none() = nb::none());
    nb::class_<Scratch>(module, "Scratch").def("__init__", [](Scratch* self, nb::capsule exchange, int64_t bytes) {
        new (self) Scratch{static_cast<const DlExchange*>(exchange.data()), bytes};
    });
    nb::class_<Call>(module, "Call")
        .def(
            "__init__",
            [](Call* self, const Runner& runner, std::vector<Allocation> allocations, std::size_t results,
               std::optional<Scratch> scratch, int64_t least_rows, int64_t most_rows, int device,
               nb::object current_stream, nb::object note_write, nb::object read_scalar, nb::object deliver) {
                if (allocations.size() > most_allocations) throw nb::value_error("a call makes too many arrays");
                new (self) Call{runner, std::move(allocations), results,    scratch,     least_rows, most_rows,
                                device, current_stream,         note_write, read_scalar, deliver};
            },
            nb::kw_only(), "runner"_a, "allocations"_a, "results"_a, "scratch"_a.none(), "least_rows"_a, "most_rows"_a,
            "device"_a, "current_stream"_a.none(), "note_write"_a.none(), "read_scalar"_a.none(), "deliver"_a.none())
        .def_ro("most_rows", &Call::most_rows);
    nb::class_<Path>(module, "Path")
        .def(nb::init<nb::dict, nb::str, int, int>())
        .def("repeat", &Path::repeat, nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg().none())
        .def("sign", &Path::sign, nb::arg().none(), nb::arg(), nb::arg().none());
}

}  // namespace anygemm
