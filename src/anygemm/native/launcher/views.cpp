#include "views.h"

#include <algorithm>
#include <atomic>

#include "dlpack.h"

namespace anygemm {
namespace {

using namespace nb::literals;
using std::int64_t;

// ---- NumPy: the first fields of `PyArray_Descr` and `PyArrayObject`, which are part of its stable ABI.

struct NumpyType {
    PyObject_HEAD PyObject* scalar_type;
    char kind, letter, byte_order, unused;
    int number;
    std::uint64_t flags;
    Py_ssize_t item_bytes;
};

struct NumpyArray {
    PyObject_HEAD char* data;
    int rank;
    Py_ssize_t *shape, *strides;
    PyObject* base;
    NumpyType* type;
    int flags;
};

constexpr int numpy_writable = 0x400;

bool read_numpy(PyObject* object, View& view) {
    const auto& array = *reinterpret_cast<const NumpyArray*>(object);
    if (array.rank > most_rank || array.type->byte_order == '>') return false;
    view.pointer = Pointer(array.data), view.device = host, view.rank = array.rank;
    view.type = int64_t(array.type->scalar_type), view.item_bytes = array.type->item_bytes;
    view.writable = array.flags & numpy_writable;
    std::copy_n(array.shape, array.rank, view.shape);
    std::copy_n(array.strides, array.rank, view.strides);
    return true;
}

// ---- PyTorch

bool is_true(nb::handle value) { return value.ptr() == Py_True; }

// The twin of `_view` in arrays/libraries/torch.py.
struct Torch {
    const DlExchange* exchange;
    nb::object is_grad_enabled, is_tracing, forward_ad;
    nb::str requires_grad = interned("requires_grad"), is_neg = interned("is_neg"), is_conj = interned("is_conj"),
            level = interned("_current_level");

    bool read(nb::handle array, View& view, bool is_new) const {
        DlTensor tensor;
        if (exchange->view(array.ptr(), &tensor)) throw nb::python_error();
        const bool on_host = tensor.device_type == dl_cpu || tensor.device_type == dl_pinned;
        if (tensor.rank > most_rank || !(on_host || tensor.device_type == dl_cuda)) return false;
        view.pointer = Pointer(tensor.data) + tensor.offset, view.device = on_host ? host : tensor.device;
        view.rank = tensor.rank, view.writable = true;
        view.type = tensor.code | tensor.bits << 8 | int64_t(tensor.lanes) << 16;
        view.item_bytes = (tensor.bits * tensor.lanes + 7) / 8;
        for (int axis = 0; axis < tensor.rank; ++axis)
            view.shape[axis] = tensor.shape[axis], view.strides[axis] = tensor.strides[axis] * view.item_bytes;
        if (is_new) return true;
        if (is_true(is_tracing())) return false;
        if (is_true(array.attr(requires_grad)) && is_true(is_grad_enabled())) return false;
        if (is_true(array.attr(is_neg)()) || (tensor.code == dl_complex && is_true(array.attr(is_conj)())))
            return false;
        return nb::cast<int>(forward_ad.attr(level)) < 0;
    }
};

// ---- Any other library says it in Python.

bool read_described(nb::handle described, View& view) {
    if (described.is_none()) return false;
    const auto field = [&](int index) { return nb::handle(PyTuple_GET_ITEM(described.ptr(), index)); };
    const auto shape = nb::borrow<nb::tuple>(field(4)), strides = nb::borrow<nb::tuple>(field(5));
    if (shape.size() > most_rank) return false;
    view.pointer = nb::cast<Pointer>(field(0)), view.device = nb::cast<int>(field(1));
    view.type = int64_t(field(2).ptr()), view.item_bytes = nb::cast<int64_t>(field(3));
    view.rank = int(shape.size()), view.writable = true;
    for (int axis = 0; axis < view.rank; ++axis)
        view.shape[axis] = nb::cast<int64_t>(shape[axis]), view.strides[axis] = nb::cast<int64_t>(strides[axis]);
    return true;
}

// ---- The types that Python has met. Nothing here is ever freed, so that it outlives the interpreter.

struct Reader {
    nb::handle type;
    int64_t library;
    const Torch* torch;
    nb::handle describe;
    const Reader* next;
};

// A list that only grows, at its head, so that it is read without a lock where Python has no GIL.
std::atomic<const Reader*> readers{nullptr};
PyTypeObject* coded_type = nullptr;

void add_reader(nb::handle type, nb::handle library, const Torch* torch, nb::handle describe) {
    auto* const reader =
        new Reader{type.inc_ref(), int64_t(library.inc_ref().ptr()), torch, describe.inc_ref(), readers};
    while (!readers.compare_exchange_weak(reader->next, reader)) continue;
}

}  // namespace

bool read_view(PyObject* array, View& view, bool is_new) {
    const Reader* found = readers;
    while (found && found->type.ptr() != reinterpret_cast<PyObject*>(Py_TYPE(array))) found = found->next;
    if (!found) return false;
    const Reader& reader = *found;
    view.library = reader.library;
    try {
        const bool is_read = reader.torch      ? reader.torch->read(array, view, is_new)
                             : reader.describe ? read_described(reader.describe(nb::handle(array)), view)
                                               : read_numpy(array, view);
        return is_read && view.pointer;
    } catch (nb::python_error& error) {
        if (!error.matches(PyExc_Exception)) throw;
        return false;  // A sparse tensor, say. Python will name the fault.
    }
}

bool is_coded(PyObject* value) { return coded_type && PyObject_TypeCheck(value, coded_type); }

void bind_views(nb::module_& module) {
    module.def("read_as_numpy", [](nb::type_object type, nb::handle library) { add_reader(type, library, {}, {}); });
    module.def("read_through", [](nb::type_object type, nb::handle library, nb::callable describe) {
        add_reader(type, library, {}, describe);
    });
    module.def(
        "read_as_torch",
        [](nb::type_object type, nb::handle library, nb::capsule exchange, nb::object is_grad_enabled,
           nb::object is_tracing, nb::object forward_ad) {
            const auto* const table = static_cast<const DlExchange*>(exchange.data());
            if (table->major != 1 || !table->view) return false;
            add_reader(type, library, new Torch{table, is_grad_enabled, is_tracing, forward_ad}, {});
            return true;
        },
        "type"_a, "library"_a, nb::kw_only(), "exchange"_a, "is_grad_enabled"_a, "is_tracing"_a, "forward_ad"_a);
    module.def("read_as_coded",
               [](nb::type_object type) { coded_type = reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr()); });
}

}  // namespace anygemm
