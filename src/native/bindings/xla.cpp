#include "bindings/xla.h"

#include <algorithm>
#include <new>
#include <stdexcept>

#include "runtime/call.h"
#include "runtime/instruction_sets.h"
#include "runtime/memory.h"

// The part of XLA's stable C interface (xla/ffi/api/c_api.h) that a handler needs. Declaring it
// here spares the build a dependency on jaxlib.
namespace ffi {

// The oldest version that has all of this. XLA refuses a handler that is newer than itself.
constexpr int major_version = 0, minor_version = 1;

enum { metadata_extension = 1 };
enum { execute_stage = 3 };
enum { buffer = 1 };
enum { scalar_attribute = 3, string_attribute = 4 };
enum { invalid_argument = 3, resource_exhausted = 8, internal = 13 };

struct Extension {
  size_t struct_size;
  int type;
  Extension* next;
};
struct Header {
  size_t struct_size;
  Extension* extension;
};
struct Version {
  Header header;
  int major_version, minor_version;
};
struct Metadata {
  size_t struct_size;
  Version version;
  uint32_t traits;
};
struct MetadataExtension {
  Extension base;
  Metadata* metadata;
};
struct Error;
struct ErrorArguments {
  Header header;
  const char* message;
  int code;
};
struct Api {
  Header header;
  Version version;
  const void* internal_api;
  Error* (*create_error)(ErrorArguments*);
};
struct Buffer {
  Header header;
  int dtype;
  void* data;
  int64_t rank;
  int64_t* dims;
};
struct ByteSpan {
  const char* data;
  size_t size;
};
struct Scalar {
  int dtype;
  void* value;
};
struct Buffers {
  Header header;
  int64_t size;
  int* types;
  Buffer** buffers;
};
struct Attributes {
  Header header;
  int64_t size;
  int* types;
  ByteSpan** names;
  void** values;
};
struct CallFrame {
  Header header;
  const Api* api;
  void* context;
  int stage;
  Buffers arguments, results;
  Attributes attributes;
};

}  // namespace ffi

namespace {

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Type type_of(int dtype) {
  constexpr Type from_1[] = {Type::boolean, Type::i8,  Type::i16, Type::i32, Type::i64, Type::u8,
                             Type::u16,     Type::u32, Type::u64, Type::f16, Type::f32, Type::f64};
  if (dtype == 16) return Type::bf16;
  require(1 <= dtype && dtype <= 12, "the kernels do not take this dtype");
  return from_1[dtype - 1];
}

std::string_view text_of(const void* span) {
  auto* bytes = static_cast<const ffi::ByteSpan*>(span);
  return {bytes->data, bytes->size};
}

// XLA's buffers are row-major.
const Array& describe(const ffi::Buffer& buffer, Array& array) {
  require(buffer.rank <= most_axes, "an array has more than 64 axes");
  array.data = static_cast<char*>(buffer.data);
  array.type = type_of(buffer.dtype);
  array.rank = int(buffer.rank);
  int64_t stride = size_of(array.type);
  for (int axis = array.rank - 1; axis >= 0; axis--) {
    array.strides[axis] = stride;
    stride *= array.shape[axis] = buffer.dims[axis];
  }
  return array;
}

const void* attribute(const ffi::Attributes& attributes, std::string_view name, int type) {
  for (int64_t i = 0; i < attributes.size; i++) {
    if (attributes.types[i] == type && text_of(attributes.names[i]) == name)
      return attributes.values[i];
  }
  throw std::invalid_argument("the attributes kernel, axis and slots are all needed");
}

// XLA's own dynamic slices first widen all of a bfloat16 array. "take_rows" is (whole, start) to
// part, and "put_rows" is (whole, start, part) to the same whole, on the first axis.
void copy_rows(const ffi::CallFrame& frame, bool put) {
  ffi::Buffer** arguments = frame.arguments.buffers;
  require(frame.arguments.size == 2 + put && frame.results.size == 1, "wrong number of buffers");
  Array whole, part;
  describe(put ? *frame.results.buffers[0] : *arguments[0], whole);
  describe(put ? *arguments[2] : *frame.results.buffers[0], part);
  require(type_of(arguments[1]->dtype) == Type::i32 && !arguments[1]->rank, "start is no int32");
  int64_t start = *static_cast<int32_t*>(arguments[1]->data);
  require(whole.rank && part.rank && whole.strides[0] == part.strides[0] && start >= 0 &&
              start + part.shape[0] <= whole.shape[0],
          "the rows do not lie within the array");
  char* rows = whole.data + start * whole.strides[0];
  std::copy_n(put ? part.data : rows, part.shape[0] * part.strides[0], put ? rows : part.data);
}

void execute(const ffi::CallFrame& frame) {
  const ffi::Attributes& attributes = frame.attributes;
  std::string_view kernel = text_of(attribute(attributes, "kernel", ffi::string_attribute));
  if (kernel == "take_rows" || kernel == "put_rows") return copy_rows(frame, kernel == "put_rows");
  std::string_view names = text_of(attribute(attributes, "slots", ffi::string_attribute));
  auto* axis =
      static_cast<const ffi::Scalar*>(attribute(attributes, "axis", ffi::scalar_attribute));
  require(type_of(axis->dtype) == Type::i64, "axis must be an int64");

  FoundKernel found = find_kernel(kernel);
  const ffi::Buffer* buffers[most_slots] = {};
  Slots results = 0;
  for (const ffi::Buffers* list : {&frame.arguments, &frame.results}) {
    for (int64_t i = 0; i < list->size; i++) {
      require(!names.empty(), "slots must name every buffer");
      size_t comma = std::min(names.find(','), names.size());
      Slot slot = find_slot(found.family, names.substr(0, comma), false);
      names.remove_prefix(std::min(comma + 1, names.size()));
      bool result = list == &frame.results;
      require(list->types[i] == ffi::buffer && !buffers[slot], "each slot takes one buffer");
      require(found.family.slots[slot].role != (result ? Role::operand : Role::result),
              "slots must name the arguments, and then the results");
      buffers[slot] = list->buffers[i];
      results |= Slots(result) << slot;
    }
  }
  require(names.empty() && buffers[X], "slots must name x, and nothing but the buffers");

  Array array;
  Call call(found, describe(*buffers[X], array), *static_cast<int64_t*>(axis->value));
  for (int slot = X + 1; slot < most_slots; slot++) {
    if (!buffers[slot]) continue;
    call.bind(slot, describe(*buffers[slot], array));
    if (results >> slot & 1) advise_huge_pages(array.data, array.bytes());
  }
  for (int64_t i = 0; i < attributes.size; i++) {
    if (attributes.types[i] != ffi::scalar_attribute) continue;
    auto* scalar = static_cast<const ffi::Scalar*>(attributes.values[i]);
    Type type = type_of(scalar->dtype);
    Slot slot = find_slot(found.family, text_of(attributes.names[i]), type >= Type::boolean);
    if (slot == no_slot) continue;
    if (type == Type::i64) call.bind(slot, *static_cast<int64_t*>(scalar->value));
    else if (type == Type::f64) call.bind(slot, *static_cast<double*>(scalar->value));
    else if (type == Type::boolean) call.bind(slot, int64_t(*static_cast<bool*>(scalar->value)));
    else require(false, "a scalar attribute must be an int64, a float64 or a bool");
  }
  call.execute({call.can_use_threads() ? default_thread_count() : 1, false, nullptr});
}

ffi::Error* fail(const ffi::CallFrame& frame, int code, const char* message) {
  ffi::ErrorArguments arguments = {{sizeof arguments, nullptr}, message, code};
  return frame.api->create_error(&arguments);
}

ffi::Error* handle(ffi::CallFrame* frame) noexcept {
  ffi::Extension* extension = frame->header.extension;
  if (extension && extension->type == ffi::metadata_extension) {
    ffi::Metadata* metadata = reinterpret_cast<ffi::MetadataExtension*>(extension)->metadata;
    metadata->version = {{sizeof(ffi::Version), nullptr}, ffi::major_version, ffi::minor_version};
    metadata->traits = 0;
    return nullptr;
  }
  try {
    if (frame->stage == ffi::execute_stage) execute(*frame);
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return fail(*frame, ffi::invalid_argument, error.what());
  } catch (const std::bad_alloc&) {
    return fail(*frame, ffi::resource_exhausted, "a logitkit kernel ran out of memory");
  } catch (...) {
    return fail(*frame, ffi::internal, "a logitkit kernel failed");
  }
}

}  // namespace

void* xla_handler() { return reinterpret_cast<void*>(handle); }
