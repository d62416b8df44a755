/* describe.c - what the Python benchmarks need to know of a model, as JSON.
 *
 *   describe CONFIG.json                                    its layers' linear modules
 *   describe CONFIG.json SEQUENCES ROWS POSITION ADAPTERS   the cost of such a step
 */
#include <stdio.h>
#include <stdlib.h>

#include "base/json/json.h"
#include "model/config/config.h"
#include "tests/bench/steps/cost.h"

/* A fused layer is listed once, and so are all experts of a layer. */
static json_t *list_modules(const struct model_config *model)
{
    json_t *list = json_array();
    for (uint32_t module = MODULE_FIRST_LAYER; module < module_count(&model->shape); module++) {
        struct module_info info = model_module(model, module);
        const struct module_spec *spec = &model->specs[info.spec];
        if (info.kind != MODULE_LINEAR || info.expert || spec->first_row)
            continue;
        char path[MODULE_PATH_BYTES];
        model_spell_path(*spec->source ? spec->source : spec->path, &info, path);
        json_array_append_new(list,
                              json_pack("{ss sb si si si}", "path", path, "is_parameter",
                                        *spec->source, "inputs", info.inputs, "outputs",
                                        spec->source_rows ? spec->source_rows : info.outputs,
                                        "copies", spec->per_expert ? model->shape.experts : 1));
    }
    return list;
}

static json_t *describe_cost(const struct model_config *model, char **words)
{
    struct cost cost = batch_cost(model, (struct batch_cost_input){
                                             .sequences = strtoul(words[0], NULL, 10),
                                             .rows = strtoul(words[1], NULL, 10),
                                             .position = strtod(words[2], NULL),
                                             .adapters = strtoul(words[3], NULL, 10),
                                         });
    return json_pack("{sf sf sf}", "bytes",
                     cost.weight_bytes + cost.adapter_bytes + cost.cache_bytes, "gemm_operations",
                     cost.gemm_operations, "mixer_operations", cost.mixer_operations);
}

int main(int argc, char **argv)
{
    static struct model_config model;
    struct error err = {.message =
                            "usage: describe CONFIG.json [SEQUENCES ROWS POSITION ADAPTERS]"};
    if ((argc != 2 && argc != 6) || !model_config_read(argv[1], NULL, &model, &err)) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    json_t *reply = argc == 2 ? list_modules(&model) : describe_cost(&model, argv + 2);
    json_dumpf(reply, stdout, JSON_COMPACT);
    json_decref(reply);
    return 0;
}
