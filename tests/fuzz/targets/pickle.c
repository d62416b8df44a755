/* pickle.c - a whole `file` of torch.save's, or its members, which get the right checksums. */
#include "formats/tensors/pickle.h"

#include <stdlib.h>
#include <string.h>
#include <zip.h>

#include "base/files/file.h"
#include "base/memory.h"
#include "formats/tensors/torch_zip.h"
#include "tests/fuzz/tensors.h"

static void write_archive(const struct input *input, const char *path)
{
    zip_t *zip = zip_open(path, ZIP_CREATE | ZIP_TRUNCATE, NULL);
    require(zip);
    for (size_t i = 0; i < input->count; i++) {
        const struct input_part *part = &input->parts[i];
        char *name = path_join("archive", part->name);
        zip_source_t *source = zip_source_buffer(zip, part->bytes.data, part->bytes.length, 0);
        zip_int64_t index = zip_file_add(zip, name, source, 0);
        if (index < 0)
            zip_source_free(source);
        else
            zip_set_file_compression(zip, (zip_uint64_t)index, ZIP_CM_STORE, 0);
        free(name);
    }
    if (zip_close(zip) < 0)
        zip_discard(zip);
}

/* In a block of its exact size, where ASan sees one byte too many. */
static void read_pickle_alone(struct span text)
{
    uint8_t *bytes = memcpy(xmalloc(text.length), text.data, text.length);
    struct pickle pickle;
    struct error err = {0};
    explained(pickle_read(bytes, text.length, &pickle, &err), &err);
    pickle_free(&pickle);
    free(bytes);
}

void fuzz(const struct input *input)
{
    char *path = path_join(scratch_folder(), "file");
    scratch_put_parts(input, (const char *[]){"file", NULL});
    if (input_part(input, "data.pkl").data) {
        read_pickle_alone(input_part(input, "data.pkl"));
        write_archive(input, path);
    }
    struct tensor_file file;
    struct error err = {0};
    if (explained(torch_zip_open(path, &file, &err), &err)) {
        read_all_tensors(&file);
        tensor_file_close(&file);
    }
    free(path);
}
