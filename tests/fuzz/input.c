#include "tests/fuzz/input.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/files/file.h"
#include "base/memory.h"

struct input input_split(const uint8_t *bytes, size_t size_bytes)
{
    struct span text = {(const char *)bytes, size_bytes};
    struct input input = {0};
    size_t at = span_starts_with(text, span_of("@@")) ? strlen("@@") : SIZE_MAX;
    while (at != SIZE_MAX && input.count < MAX_PARTS) {
        size_t name_end = span_find(text, at, span_of("\n"));
        if (name_end == SIZE_MAX)
            break;
        size_t start = name_end + 1, end = span_find(text, start, span_of("\n@@"));
        struct input_part *part = &input.parts[input.count++];
        part->name = xmemdup(text.data + at, name_end - at);
        buffer_append(&part->bytes, text.data + start,
                      (end == SIZE_MAX ? size_bytes : end) - start);
        at = end == SIZE_MAX ? end : end + strlen("\n@@");
    }
    return input;
}

void input_free(struct input *input)
{
    for (size_t i = 0; i < input->count; i++) {
        free(input->parts[i].name);
        buffer_free(&input->parts[i].bytes);
    }
}

struct span input_part(const struct input *input, const char *name)
{
    for (size_t i = 0; i < input->count; i++)
        if (strcmp(input->parts[i].name, name) == 0)
            return span_of_buffer(&input->parts[i].bytes);
    return (struct span){0};
}

json_t *input_json(const struct input *input, const char *name)
{
    struct span text = input_part(input, name);
    struct error err;
    return text.data ? json_parse(text.data, text.length, name, &err) : NULL;
}

/* ---- Files */

char *run_path(const char *name)
{
    const char *folder = getenv("FUZZ_FOLDER");
    if (!folder) {
        fputs("FUZZ_FOLDER is not set: start this through tests/fuzz/run.py\n", stderr);
        _exit(2);
    }
    return path_join(folder, name);
}

const char *scratch_folder(void)
{
    static char *folder;
    if (!folder)
        folder = run_path("scratch");
    return folder;
}

void scratch_put(const char *name, struct span bytes)
{
    char *path = path_join(scratch_folder(), name);
    unlink(path);
    if (bytes.data) {
        struct error err;
        int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
        require(fd >= 0 && file_write_all(fd, path, bytes.data, bytes.length, &err));
        close(fd);
    }
    free(path);
}

void scratch_put_parts(const struct input *input, const char *const *names)
{
    for (; *names; names++)
        scratch_put(*names, input_part(input, *names));
}

/* ---- Findings */

void broken_promise(const char *condition, const char *file, int line)
{
    fprintf(stderr, "%s:%d: broken promise: %s\n", file, line, condition);
    abort();
}

bool explained(bool ok, const struct error *err)
{
    require(ok || (err->code != ERR_NONE && err->code != ERR_INTERNAL && err->message[0]));
    return ok;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size_bytes);
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size_bytes)
{
    struct input input = input_split(bytes, size_bytes);
    fuzz(&input);
    input_free(&input);
    return 0;
}
