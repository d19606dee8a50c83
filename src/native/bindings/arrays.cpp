#include "bindings/arrays.h"

#include <algorithm>
#include <atomic>
#include <iterator>

namespace nb = nanobind;

namespace {

// NumPy's documented __array_struct__.
struct ArrayStruct {
  static constexpr int native_byte_order = 0x200, writeable = 0x400;
  int two, rank;
  char kind;
  int item_size, flags;
  intptr_t *shape, *strides;
  void* data;
};

struct Dtype {
  Type type;
  char kind;
};

// In the order of the dtypes given to accept_tensors. NumPy calls bfloat16 a two-byte void.
constexpr Dtype dtypes[] = {
    {Type::f32, 'f'}, {Type::bf16, 'V'}, {Type::f16, 'f'},    {Type::f64, 'f'}, {Type::i64, 'i'},
    {Type::i32, 'i'}, {Type::i16, 'i'},  {Type::i8, 'i'},     {Type::u64, 'u'}, {Type::u32, 'u'},
    {Type::u16, 'u'}, {Type::u8, 'u'},   {Type::boolean, 'b'}};
constexpr size_t dtype_count = std::size(dtypes);

// These objects are held for the life of the process.
struct Torch {
  nb::handle tensor_type, thread_count, dtypes[dtype_count];
};
std::atomic<const Torch*> torch{nullptr};
struct {
  nb::handle array_struct, dtype, shape, stride, data_ptr, storage_offset;
} names;

[[noreturn]] void refuse_dtype() { throw nb::type_error("the kernels do not take this dtype"); }

void read_integers(nb::handle tuple, int count, int64_t factor, int64_t* to) {
  for (int i = 0; i < count; i++) {
    PyObject* item = PyTuple_GetItem(tuple.ptr(), i);
    long long value = item ? PyLong_AsLongLong(item) : -1;
    if (value == -1 && PyErr_Occurred()) throw nb::python_error();
    to[i] = value * factor;
  }
}

void describe_tensor(const Torch& torch, nb::handle object, Array& array) {
  nb::object dtype = nb::getattr(object, names.dtype), shape = nb::getattr(object, names.shape);
  size_t found = 0;
  while (found < dtype_count && !dtype.is(torch.dtypes[found])) found++;
  if (found == dtype_count) refuse_dtype();
  array.type = dtypes[found].type;
  array.data = reinterpret_cast<char*>(nb::cast<uintptr_t>(object.attr(names.data_ptr)()));
  Py_ssize_t rank = PyTuple_Size(shape.ptr());
  if (rank < 0) throw nb::python_error();
  if (rank > most_axes) throw nb::value_error("a tensor has more than 64 axes");
  array.rank = int(rank);
  if (rank) {
    read_integers(shape, array.rank, 1, array.shape);
    read_integers(object.attr(names.stride)(), array.rank, size_of(array.type), array.strides);
  }
  // Freed storage starts at address 0. Asking for the offset takes time, so only low addresses do.
  uintptr_t address = reinterpret_cast<uintptr_t>(array.data);
  if (uint64_t(address) >> 44 || std::count(array.shape, array.shape + rank, 0)) return;
  if (address == nb::cast<uintptr_t>(object.attr(names.storage_offset)()) * size_of(array.type))
    throw nb::value_error("a tensor's storage has been freed");
}

}  // namespace

ArrayReader::~ArrayReader() {
  for (int i = 0; i < held_count_; i++) Py_DECREF(held_[i]);
}

const Array& ArrayReader::describe(nb::handle object, bool to_write) {
  const Torch* known = torch;
  was_tensor_ =
      known &&
      PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(known->tensor_type.ptr()));
  if (was_tensor_) describe_tensor(*known, object, array_);
  else describe_numpy(object, to_write);
  return array_;
}

void ArrayReader::describe_numpy(nb::handle object, bool to_write) {
  // A NumPy scalar's value is a copy that the capsule owns.
  PyObject* capsule = nb::getattr(object, names.array_struct).release().ptr();
  held_[held_count_++] = capsule;
  auto* layout = static_cast<const ArrayStruct*>(PyCapsule_GetPointer(capsule, nullptr));
  if (!layout) throw nb::python_error();
  if (to_write && !(layout->flags & ArrayStruct::writeable))
    throw nb::value_error("a kernel's result is read-only");
  array_.data = static_cast<char*>(layout->data);
  array_.rank = layout->rank;
  for (int axis = 0; axis < layout->rank; axis++) {
    array_.shape[axis] = layout->shape[axis];
    array_.strides[axis] = layout->strides[axis];
  }
  if (!(layout->flags & ArrayStruct::native_byte_order)) refuse_dtype();
  for (const Dtype& dtype : dtypes) {
    array_.type = dtype.type;
    if (dtype.kind == layout->kind && size_of(dtype.type) == layout->item_size) return;
  }
  refuse_dtype();
}

void intern_attribute_names() {
  auto intern = PyUnicode_InternFromString;
  names = {intern("__array_struct__"), intern("dtype"),    intern("shape"),
           intern("stride"),           intern("data_ptr"), intern("storage_offset")};
}

void accept_tensors(nb::handle tensor_type, nb::tuple given, nb::handle thread_count) {
  if (!PyType_Check(tensor_type.ptr())) throw nb::type_error("tensor_type must be a type");
  if (given.size() != dtype_count) throw nb::value_error("wrong number of dtypes");
  // An earlier record stays, since another thread may be reading it.
  auto* known = new Torch{tensor_type.inc_ref(), thread_count.inc_ref(), {}};
  for (size_t i = 0; i < dtype_count; i++) known->dtypes[i] = nb::object(given[i]).release();
  torch = known;
}

int tensor_thread_count() { return nb::cast<int>(torch.load()->thread_count()); }
