/* data.c - the `file` that `loractl eval` is given. */
#include "tui/eval/data.h"

#include <stdlib.h>

#include "base/files/file.h"
#include "tests/fuzz/input.h"

/* What was accepted once gives the same rows again, each from a later line than the last. */
static void read_again(struct data *data)
{
    struct error err = {0};
    json_int_t line = 0;
    require(data_rewind(data, &err));
    for (uint64_t i = 0; i <= data->rows; i++) {
        json_t *rows = data_read(data, 1, &err), *row = json_array_get(rows, 0);
        require(rows && !row == (i == data->rows));
        json_int_t next = json_integer_value(json_object_get(row, "line"));
        require(!row || next > line);
        line = next;
        json_decref(rows);
    }
}

void fuzz(const struct input *input)
{
    scratch_put("file", input_part(input, "file"));
    char *path = path_join(scratch_folder(), "file");
    struct data data;
    struct error err = {0};
    if (explained(data_open(path, &data, &err), &err))
        read_again(&data);
    data_close(&data);
    free(path);
}
