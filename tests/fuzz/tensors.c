#include "tests/fuzz/tensors.h"

#include <endian.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/size.h"

void scratch_put_safetensors(const char *name, struct span header, struct span data)
{
    struct buffer file = {0};
    if (header.data) {
        uint64_t length = htole64(header.length);
        buffer_append(&file, &length, sizeof length);
        buffer_append(&file, header.data, header.length);
        buffer_append(&file, data.data, data.length);
    }
    scratch_put(name, (struct span){file.data, file.length});
    buffer_free(&file);
}

void read_all_tensors(const struct tensor_file *file)
{
    for (size_t i = 0; i < file->count; i++) {
        const struct tensor *tensor = &file->tensors[i];
        require(strlen(tensor->name) <= file->mapping_bytes * 4 + MIB);
        require(tensor_shape_text(tensor).text[0] == '[');
        if (tensor->foreign_dtype)
            continue;
        float *values = xcalloc(tensor->count, sizeof *values);
        tensor_read(tensor, 0, tensor->count, values);
        bool finite = true, zero = true;
        for (uint64_t at = 0; at < tensor->count; at++) {
            finite &= isfinite(values[at]) != 0;
            zero &= values[at] == 0;
        }
        require(finite == values_are_finite(tensor->data, tensor->dtype, tensor->count));
        require(zero == values_are_zero(tensor->data, tensor->dtype, tensor->count));
        free(values);
    }
}
