/* safetensors.h - a .safetensors file, checked and mapped. */
#pragma once

#include "base/error.h"
#include "formats/tensors/tensor.h"

/* On success the tensors cover the file's data exactly, without gap or overlap, and are in its
 * order. Close it with tensor_file_close. On failure nothing is held. */
bool safetensors_open(const char *path, struct tensor_file *out, struct error *err);
