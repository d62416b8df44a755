#include "formats/peft/write.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/files/file.h"
#include "base/memory.h"
#include "formats/peft/peft.h"

bool peft_write_config(const char *folder, json_t *config, struct error *err)
{
    struct buffer text = {0};
    json_append(&text, config);
    json_decref(config);
    char *path = path_join(folder, PEFT_CONFIG_FILE);
    bool ok = file_replace(path, text.data, text.length, err);
    free(path);
    buffer_free(&text);
    return ok;
}

struct module_name peft_written_name(const struct model_config *model, uint32_t module)
{
    return module_name(module_usual_prefix(model), model_module(model, module).path);
}

static void write_header(const struct model_config *model, const struct peft_output *tensors,
                         size_t count, FILE *file)
{
    json_t *header = json_object();
    json_int_t offset = 0;
    for (const struct peft_output *tensor = tensors; tensor < tensors + count; tensor++) {
        struct module_info info = model_module(model, tensor->module);
        char *name =
            xasprintf("base_model.model.%s.%s", peft_written_name(model, tensor->module).text,
                      peft_part_name(tensor->part, info.kind));
        bool is_vector = tensor->part == PART_B_BIAS || tensor->part == PART_BIAS;
        json_t *shape = json_pack(is_vector ? "[i]" : "[i, i]", tensor->rows, tensor->columns);
        json_int_t end = offset + (json_int_t)sizeof(float) * tensor->rows * tensor->columns;
        json_object_set_new(header, name,
                            json_pack("{s:s, s:o, s:[I, I]}", "dtype", "F32", "shape", shape,
                                      "data_offsets", offset, end));
        offset = end;
        free(name);
    }
    struct buffer text = {0};
    json_append(&text, header);
    json_decref(header);
    while (text.length % sizeof(uint64_t))
        buffer_append_byte(&text, ' ');
    fwrite(&(uint64_t){text.length}, sizeof(uint64_t), 1, file);
    fwrite(text.data, 1, text.length, file);
    buffer_free(&text);
}

bool peft_write_weights(const char *folder, const struct model_config *model,
                        const struct peft_output *tensors, size_t count, peft_filler *fill,
                        const void *context, struct error *err)
{
    char *path = path_join(folder, "adapter_model.safetensors");
    FILE *file = fopen(path, "wxe");
    bool ok = file != NULL;
    if (ok) {
        write_header(model, tensors, count, file);
        for (const struct peft_output *tensor = tensors; tensor < tensors + count; tensor++) {
            size_t elements = (size_t)tensor->rows * tensor->columns;
            float *values = xcalloc(elements, sizeof *values);
            fill(context, tensor, values);
            ok = ok && fwrite(values, sizeof *values, elements, file) == elements;
            free(values);
        }
        ok = ok && !ferror(file);
        ok = fclose(file) == 0 && ok;
    }
    if (!ok)
        error_set_errno(err, "write %s", path);
    free(path);
    return ok;
}
