/* safetensors.c - a whole `file`, or a `header` and its `data` behind the right length. */
#include "formats/tensors/safetensors.h"

#include <stdlib.h>

#include "base/files/file.h"
#include "tests/fuzz/tensors.h"

/* ASan does not watch a mapping, so this is checked here. */
static void require_exact_cover(const struct tensor_file *file)
{
    uintptr_t start = (uintptr_t)file->mapping, end = start + file->mapping_bytes;
    for (size_t i = file->count; i-- > 0;) {
        const struct tensor *tensor = &file->tensors[i];
        require(tensor->size_bytes < end - start);
        end -= tensor->size_bytes;
        require((uintptr_t)tensor->data == end);
        require(tensor->foreign_dtype ||
                tensor->count * dtype_bytes(tensor->dtype) == tensor->size_bytes);
    }
}

void fuzz(const struct input *input)
{
    if (input_part(input, "file").data)
        scratch_put("file", input_part(input, "file"));
    else
        scratch_put_safetensors("file", input_part(input, "header"), input_part(input, "data"));
    char *path = path_join(scratch_folder(), "file");
    struct tensor_file file;
    struct error err = {0};
    if (explained(safetensors_open(path, &file, &err), &err)) {
        require_exact_cover(&file);
        read_all_tensors(&file);
        tensor_file_close(&file);
    }
    free(path);
}
