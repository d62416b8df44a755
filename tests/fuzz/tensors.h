/* tensors.h - writing and reading tensor files, for the targets that share it. */
#pragma once

#include "formats/tensors/tensor.h"
#include "tests/fuzz/input.h"

/* Writes a safetensors file to the scratch folder or, for a header of NULL, removes it. */
void scratch_put_safetensors(const char *name, struct span header, struct span data);

/* Reads every name and every value. */
void read_all_tensors(const struct tensor_file *file);
