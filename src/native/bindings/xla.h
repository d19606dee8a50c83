// The kernels as an XLA custom call, for jax.ffi.
//
// The attributes are `kernel`, `axis` and `slots`, which names the arguments and then the results,
// with commas between. Any other scalar attribute is the slot of its name.
#pragma once

// The address of an XLA_FFI_Handler.
void* xla_handler();
