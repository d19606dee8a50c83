// The slot of the kernels that take a list of classes for each row.
#pragma once

#include "runtime/slots.h"

namespace {
SLOT(Tokens, "tokens", list, integers, operand);
}
