#include "formats/head/folder.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/files/file.h"
#include "base/memory.h"
#include "base/size.h"
#include "base/text/cstring.h"

#define FILE_LIMIT_BYTES (4 * MIB)
#define MAX_LABEL_BYTES 256
#define MODULES_FILE "modules.json"
#define POOLING_FILE "1_Pooling/config.json"
#define INPUT_FILE "sentence_bert_config.json"
#define MODEL_FILE "config_sentence_transformers.json"
#define CAUSAL_ONLY "so it needs bidirectional attention, and lorad runs causal attention only"

const char *const head_file_names[] = {"config.json", MODULES_FILE, POOLING_FILE,
                                       INPUT_FILE,    MODEL_FILE,   NULL};

struct reader {
    enum task task;
    uint32_t outputs;
    json_t *head;
    bool has_pooling_module;
    bool skips_prompt;
    size_t misfit_labels; /* how many config.json names, if that is not one for each output */
};

static void set_activation(struct reader *reader, enum head_activation activation)
{
    json_put(reader->head, "activation", json_string(head_activation_names[activation]));
}

static void set_flag(struct reader *reader, const char *key, bool is_set)
{
    if (is_set)
        json_put(reader->head, key, json_true());
}

/* "torch.nn.modules.linear.Identity" is "Identity". */
static const char *class_name(const char *path)
{
    const char *dot = strrchr(path, '.');
    return dot ? dot + 1 : path;
}

static bool read_activation_class(struct reader *reader, const json_t *object, const char *key,
                                  struct error *err)
{
    const char *path = NULL;
    if (!json_read_string(object, key, &path, err))
        return false;
    if (!path || reader->task != TASK_CLASSIFY)
        return true;
    const char *name = class_name(path);
    if (strcmp(name, "Identity") == 0)
        set_activation(reader, HEAD_NONE);
    else if (strcmp(name, "Sigmoid") == 0)
        set_activation(reader, HEAD_SIGMOID);
    else if (strcmp(name, "Softmax") == 0)
        set_activation(reader, HEAD_SOFTMAX);
    else
        return fail(err, ERR_UNSUPPORTED,
                    "%s is %.100s, and lorad applies only Identity, Sigmoid and Softmax: set it to "
                    "torch.nn.Identity, and apply yours to the result",
                    key, path);
    return true;
}

/* ---- config.json */

static bool set_label(struct reader *reader, size_t index, json_t *label, struct error *err)
{
    char number[24];
    snprintf(number, sizeof number, "%lld", json_integer_value(label));
    const char *text = json_is_integer(label) ? number : json_string_value(label);
    if (!text || !*text || strlen(text) > MAX_LABEL_BYTES ||
        strlen(text) < json_string_length(label))
        return fail(err, ERR_INVALID, "label %zu must be a string of 1 to %d bytes", index,
                    MAX_LABEL_BYTES);
    json_array_set_new(json_field(reader->head, "labels"), index, json_text(text));
    return true;
}

static bool read_id2label(struct reader *reader, const json_t *names, struct error *err)
{
    if (names && !json_is_object(names))
        return fail(err, ERR_INVALID, "id2label must be an object");
    if (json_object_size(names) != reader->outputs) {
        reader->misfit_labels = json_object_size(names);
        return true;
    }
    for (uint32_t i = 0; i < reader->outputs; i++) {
        char key[16];
        snprintf(key, sizeof key, "%u", i);
        if (!set_label(reader, i, json_field(names, key), err))
            return fail_context(err, "id2label");
    }
    return true;
}

static bool read_problem_type(struct reader *reader, const json_t *config, struct error *err)
{
    const char *type = "single_label_classification";
    if (!json_read_string(config, "problem_type", &type, err))
        return false;
    if (strcmp(type, "regression") == 0)
        set_activation(reader, HEAD_NONE);
    else if (strcmp(type, "multi_label_classification") == 0)
        set_activation(reader, HEAD_SIGMOID);
    else if (strcmp(type, "single_label_classification") != 0)
        return fail(err, ERR_INVALID, "problem_type is '%.100s', which transformers does not know",
                    type);
    return true;
}

static bool check_causal(const json_t *config, struct error *err)
{
    if (json_is_false(json_field(config, "is_causal")))
        return fail(err, ERR_UNSUPPORTED, "is_causal is false, " CAUSAL_ONLY);
    if (json_is_true(json_field(config, "use_bidirectional_attention")))
        return fail(err, ERR_UNSUPPORTED, "use_bidirectional_attention is true, " CAUSAL_ONLY);
    return head_check_class(json_array_get(json_field(config, "architectures"), 0), err);
}

static bool read_config(struct reader *reader, const json_t *config, struct error *err)
{
    const json_t *text_config = json_field(config, "text_config");
    if (!check_causal(config, err) || !check_causal(text_config, err))
        return false;
    if (reader->task != TASK_CLASSIFY)
        return true;
    int64_t pad = -1;
    if (!json_read_integer(config, "pad_token_id", -1, INT32_MAX, &pad, err) ||
        !json_read_integer(text_config, "pad_token_id", -1, INT32_MAX, &pad, err))
        return false;
    if (pad >= 0)
        json_put_count(reader->head, "pad_token", pad);
    return read_id2label(reader, json_field(config, "id2label"), err) &&
           read_problem_type(reader, config, err) &&
           read_activation_class(reader, config, "sbert_ce_default_activation_function", err) &&
           read_activation_class(reader, json_field(config, "sentence_transformers"),
                                 "activation_fn", err);
}

/* ---- sentence-transformers' files */

static bool read_modules(struct reader *reader, const json_t *modules, struct error *err)
{
    for (size_t i = 0; i < json_array_size(modules); i++) {
        const char *type = "", *path = "";
        if (!json_read_string(json_array_get(modules, i), "type", &type, err) ||
            !json_read_string(json_array_get(modules, i), "path", &path, err))
            return false;
        const char *name = text_starts_with(type, "sentence_transformers.") ? class_name(type) : "";
        bool pools = reader->task == TASK_EMBED && strcmp(name, "Pooling") == 0 &&
                     strcmp(path, "1_Pooling") == 0;
        bool normalizes = reader->has_pooling_module && strcmp(name, "Normalize") == 0;
        if (!pools && !normalizes && (i > 0 || strcmp(name, "Transformer") != 0))
            return fail(err, ERR_UNSUPPORTED,
                        "module %zu is %.100s, and lorad runs only a Transformer, which an "
                        "embedding adapter follows with Pooling and Normalize",
                        i, type);
        reader->has_pooling_module |= pools;
    }
    return reader->task != TASK_EMBED || reader->has_pooling_module ||
           fail(err, ERR_UNSUPPORTED, "it lists no Pooling module, so it makes no single vector");
}

/* Older versions have a switch for each mode, and newer ones a name or a list of names. */
static bool read_pooling_mode(const json_t *config, const char **mode, struct error *err)
{
    const json_t *named = json_field(config, "pooling_mode"), *value;
    size_t count = json_is_array(named) ? json_array_size(named) : named != NULL;
    *mode =
        named ? json_string_value(json_is_array(named) ? json_array_get(named, 0) : named) : "mean";
    const char *key;
    json_object_foreach ((json_t *)config, key, value) {
        if (!named && text_starts_with(key, "pooling_mode_") && json_is_true(value)) {
            *mode = text_after(key, "pooling_mode_");
            count++;
        }
    }
    return (*mode && count <= 1) ||
           fail(err, ERR_UNSUPPORTED, "it must choose one way of pooling: lasttoken or mean");
}

static bool read_pooling(struct reader *reader, const json_t *config, struct error *err)
{
    const char *mode = NULL;
    if (reader->task != TASK_EMBED)
        return true;
    if (!read_pooling_mode(config, &mode, err))
        return false;
    bool mean = strcmp(mode, "mean") == 0 || strcmp(mode, "mean_tokens") == 0;
    set_flag(reader, "mean", mean);
    reader->skips_prompt = mean && json_is_false(json_field(config, "include_prompt"));
    if (text_starts_with(mode, "cls"))
        return fail(err, ERR_UNSUPPORTED, "it pools the first token, " CAUSAL_ONLY);
    return mean || strcmp(mode, "lasttoken") == 0 ||
           fail(err, ERR_UNSUPPORTED, "it pools by %.100s, and lorad has only lasttoken and mean",
                mode);
}

static bool check_processing(const json_t *settings, struct error *err)
{
    static const char *const known[] = {"add_generation_prompt", "max_length",   "padding",
                                        "pad_to_multiple_of",    "padding_side", "truncation",
                                        "restore_suffix"};
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)settings, key, value) {
        size_t i = 0;
        while (i < COUNT_OF(known) && strcmp(key, known[i]) != 0)
            i++;
        if (i == COUNT_OF(known))
            return fail(err, ERR_UNSUPPORTED,
                        "processing_kwargs sets %.100s, which lorad does not apply: remove it, and "
                        "send token ids",
                        key);
    }
    return true;
}

/* Where the tokenizer has a chat template, newer versions put every text in it. */
static bool read_input(struct reader *reader, const json_t *config, struct error *err)
{
    const json_t *processing = json_field(config, "processing_kwargs");
    const json_t *chat = json_field(processing, "chat_template");
    bool as_chat = json_field(json_field(config, "modality_config"), "message");
    set_flag(reader, "as_chat", as_chat);
    set_flag(reader, "add_generation_prompt",
             as_chat && json_is_true(json_field(chat, "add_generation_prompt")));
    if (json_is_true(json_field(config, "do_lower_case")))
        return fail(err, ERR_UNSUPPORTED,
                    "do_lower_case is true, and lorad leaves texts as they are: set it to false, "
                    "and send texts in lower case");
    return check_processing(chat, err) && check_processing(json_field(processing, "text"), err) &&
           check_processing(json_field(processing, "common"), err);
}

static bool read_model(struct reader *reader, const json_t *config, struct error *err)
{
    const char *name = "", *prompt = "";
    uint32_t dimensions = 0;
    if (!json_read_string(config, "default_prompt_name", &name, err) ||
        !json_read_string(json_field(config, "prompts"), name, &prompt, err) ||
        !json_read_count(config, "truncate_dim", 1, INT32_MAX, &dimensions, err))
        return false;
    if (*prompt && reader->skips_prompt && !json_field(reader->head, "as_chat"))
        return fail(err, ERR_UNSUPPORTED,
                    "it has a default prompt, which include_prompt leaves out of the mean, and "
                    "lorad takes the mean of all tokens");
    if (*prompt)
        json_put(reader->head, "prompt", json_text(prompt));
    if (reader->task == TASK_EMBED && dimensions && dimensions < reader->outputs)
        json_put_count(reader->head, "dimensions", dimensions);
    return read_activation_class(reader, config, "activation_fn", err);
}

/* ---- The operator's options */

static bool read_options(struct reader *reader, const json_t *options, struct error *err)
{
    const json_t *labels = json_field(options, "labels");
    if (reader->task != TASK_CLASSIFY)
        return true;
    if (labels && json_array_size(labels) != reader->outputs)
        return fail(err, ERR_INVALID, "%zu label%s given, but the classifier has %u output%s",
                    json_array_size(labels), json_array_size(labels) == 1 ? " was" : "s were",
                    reader->outputs, plural(reader->outputs));
    for (size_t i = 0; i < json_array_size(labels); i++)
        if (!set_label(reader, i, json_array_get(labels, i), err))
            return false;
    reader->misfit_labels = labels ? 0 : reader->misfit_labels;
    if (json_is_true(json_field(options, "multi_label")))
        set_activation(reader, HEAD_SIGMOID);
    return true;
}

json_t *head_options(const json_t *description)
{
    const char *activation = json_string_value(json_field(description, "activation"));
    json_t *labels = json_field(description, "labels");
    json_t *options = json_pack("{s:o*}", "labels", json_deep_copy(labels));
    if (activation && strcmp(activation, head_activation_names[HEAD_SIGMOID]) == 0)
        json_put(options, "multi_label", json_true());
    return options;
}

/* ---- The whole */

/* A later file overrules an earlier one. */
static const struct head_file {
    const char *name;
    json_type type;
    bool (*read)(struct reader *reader, const json_t *root, struct error *err);
} files[] = {
    {"config.json", JSON_OBJECT, read_config}, {MODULES_FILE, JSON_ARRAY, read_modules},
    {POOLING_FILE, JSON_OBJECT, read_pooling}, {INPUT_FILE, JSON_OBJECT, read_input},
    {MODEL_FILE, JSON_OBJECT, read_model},     {HEAD_OPTIONS_FILE, JSON_OBJECT, read_options},
};

static bool read_file(struct reader *reader, const char *path, const struct head_file *file,
                      struct error *err)
{
    if (!path_exists(path))
        return file->read != read_pooling || !reader->has_pooling_module ||
               fail(err, ERR_INVALID,
                    MODULES_FILE " lists a Pooling module, but " POOLING_FILE
                                 " is missing: copy the whole folder");
    struct buffer text = {0};
    json_t *root = file_read(path, FILE_LIMIT_BYTES, &text, err)
                       ? json_parse(text.data, text.length, file->name, err)
                       : NULL;
    bool ok = root && (json_typeof(root) == file->type ||
                       fail(err, ERR_INVALID, "%s must hold a JSON %s", file->name,
                            file->type == JSON_ARRAY ? "array" : "object"));
    if (ok && !file->read(reader, root, err))
        ok = file->read != read_options && fail_context(err, "%s", file->name);
    json_decref(root);
    buffer_free(&text);
    return ok;
}

bool head_has_pooling(const char *folder)
{
    char *path = path_join(folder, MODULES_FILE);
    struct buffer text = {0};
    struct error ignored;
    bool found = file_read(path, FILE_LIMIT_BYTES, &text, &ignored) &&
                 strstr(buffer_text(&text), ".Pooling\"");
    buffer_free(&text);
    free(path);
    return found;
}

bool head_check_class(const json_t *name, struct error *err)
{
    const char *text = json_is_string(name) ? json_string_value(name) : "";
    return !(strstr(text, "BiModel") || strstr(text, "BiFor") || strstr(text, "Bidirectional") ||
             text_ends_with(text, "EncoderModel")) ||
           fail(err, ERR_UNSUPPORTED, "it was trained in a %.100s, " CAUSAL_ONLY, text);
}

json_t *head_read(const char *folder, enum task task, uint32_t outputs, struct error *err)
{
    struct reader reader = {task, outputs, .head = json_pack("{s:s}", "task", task_names[task])};
    set_activation(&reader, task == TASK_EMBED ? HEAD_NORMALIZE
                            : outputs > 1      ? HEAD_SOFTMAX
                                               : HEAD_SIGMOID);
    if (task == TASK_CLASSIFY)
        json_put(reader.head, "labels", json_array());
    for (uint32_t i = 0; task == TASK_CLASSIFY && i < outputs; i++)
        json_array_append_new(json_field(reader.head, "labels"), json_sprintf("LABEL_%u", i));

    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(files); i++) {
        char *path = path_join(folder, files[i].name);
        ok = read_file(&reader, path, &files[i], err);
        free(path);
    }
    if (ok && reader.misfit_labels)
        ok = fail(err, ERR_INVALID,
                  "config.json: id2label names %zu label%s, but the classifier has %u output%s: "
                  "correct it, or give --labels",
                  reader.misfit_labels, plural(reader.misfit_labels), outputs, plural(outputs));
    if (ok)
        return reader.head;
    json_decref(reader.head);
    return NULL;
}
