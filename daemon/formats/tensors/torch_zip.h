/* torch_zip.h - a dictionary of tensors as torch.save writes it: a ZIP of a pickle and storages. */
#pragma once

#include "base/error.h"
#include "formats/tensors/tensor.h"

/* Reads the tensors into memory, row-major whatever their strides were. Close it with
 * tensor_file_close. On failure nothing is held. */
bool torch_zip_open(const char *path, struct tensor_file *out, struct error *err);
