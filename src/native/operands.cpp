#include "operands.h"

namespace nb = nanobind;

namespace {

// NumPy's documented __array_struct__.
struct ArrayStruct {
  int two, rank;
  char kind;
  int item_size, flags;
  intptr_t *shape, *strides;
  void* data;
};

struct Known {
  Type type;
  char kind;
  int size;
};

// In the order of the dtypes given to accept_tensors. NumPy calls bfloat16 a two-byte void.
constexpr Known known[] = {{Type::f32, 'f', 4},    {Type::bf16, 'V', 2}, {Type::f16, 'f', 2},
                           {Type::f64, 'f', 8},    {Type::i64, 'i', 8},  {Type::i32, 'i', 4},
                           {Type::i16, 'i', 2},    {Type::i8, 'i', 1},   {Type::u64, 'u', 8},
                           {Type::u32, 'u', 4},    {Type::u16, 'u', 2},  {Type::u8, 'u', 1},
                           {Type::boolean, 'b', 1}};

// Held for the life of the process.
nb::handle tensor_type, tensor_dtypes, thread_count;

nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

void describe_numpy(nb::handle object, Array& array) {
  static nb::handle name = interned("__array_struct__");
  nb::capsule capsule = nb::cast<nb::capsule>(nb::getattr(object, name));
  const auto& layout = *static_cast<const ArrayStruct*>(capsule.data());
  array.data = static_cast<char*>(layout.data);
  array.rank = layout.rank;
  for (int axis = 0; axis < layout.rank; axis++) {
    array.shape[axis] = layout.shape[axis];
    array.strides[axis] = layout.strides[axis];
  }
  for (const Known& dtype : known) {
    if (dtype.kind == layout.kind && dtype.size == layout.item_size) array.type = dtype.type;
  }
}

void describe_tensor(nb::handle object, Array& array) {
  static nb::handle dtype_name = interned("dtype"), shape_name = interned("shape");
  static nb::handle stride_name = interned("stride"), pointer_name = interned("data_ptr");
  nb::object dtype = nb::getattr(object, dtype_name), shape = nb::getattr(object, shape_name);
  int size = 0;
  for (size_t i = 0; i < sizeof known / sizeof known[0] && !size; i++) {
    if (dtype.ptr() == PyTuple_GET_ITEM(tensor_dtypes.ptr(), i))
      array.type = known[i].type, size = known[i].size;
  }
  array.data = reinterpret_cast<char*>(nb::cast<uintptr_t>(object.attr(pointer_name)()));
  array.rank = int(PyTuple_GET_SIZE(shape.ptr()));
  if (array.rank > most_axes) throw nb::value_error("a tensor has more than 64 axes");
  if (array.rank == 0) return;
  nb::object strides = object.attr(stride_name)();
  for (int axis = 0; axis < array.rank; axis++) {
    array.shape[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), axis));
    array.strides[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(strides.ptr(), axis)) * size;
  }
}

}  // namespace

bool describe(nb::handle object, Array& array) {
  array.type = Type::absent;
  bool tensor =
      tensor_type &&
      PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type.ptr()));
  tensor ? describe_tensor(object, array) : describe_numpy(object, array);
  if (array.type == Type::absent) throw nb::type_error("the kernels do not take this dtype");
  return tensor;
}

void accept_tensors(nb::handle type, nb::tuple dtypes, nb::handle count) {
  if (dtypes.size() != sizeof known / sizeof known[0])
    throw nb::value_error("wrong number of dtypes");
  tensor_type = type.inc_ref();
  tensor_dtypes = dtypes.release();
  thread_count = count.inc_ref();
}

int tensor_thread_count() { return nb::cast<int>(thread_count()); }
