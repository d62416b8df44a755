/* chat.h - a model's chat templates and named special tokens, which turn messages into a prompt.
 *
 * The result is what transformers' apply_chat_template gives; encode it without special tokens.
 * A chat never changes once set up, so any number of threads may render with it at once.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/json/json.h"

struct chat;

/* Every file of an adapter's folder that chat_load may read, ending with NULL. */
extern const char *const chat_file_names[];

/* Fails only on a file that can't be read or is not the JSON it should be. A missing template, or
 * one that does not parse, is reported by chat_check and chat_render, so that the model still
 * serves completions. For an adapter, `base` supplies the templates if the folder has none, and
 * each special token that it does not name; it is copied from, and may be NULL. */
bool chat_load(const char *folder, const struct chat *base, struct chat **out, struct error *err);

/* A chat with this template and the special tokens of `base`, which may be NULL. A template that
 * does not parse is an error here. */
bool chat_from_template(const char *source, size_t length, const struct chat *base,
                        struct chat **out, struct error *err);

/* The same from a chat_template.json, or any JSON object with a "chat_template" member. */
bool chat_from_json(const char *text, size_t length, const struct chat *base, struct chat **out,
                    struct error *err);

/* NULL is allowed. */
void chat_free(struct chat *chat);

/* Whether there is any template, usable or not. */
bool chat_has_template(const struct chat *chat);

/* Whether one of them is empty or only white space. */
bool chat_has_blank_template(const struct chat *chat);

/* The text of the default template, or NULL. */
const char *chat_template_source(const struct chat *chat);

/* Whether the source of a template holds this text. */
bool chat_template_mentions(const struct chat *chat, const char *text);

/* Whether the template for such a request names the role in quotes, which is how vLLM tells. */
bool chat_knows_role(const struct chat *chat, bool has_tools, const char *role);

/* Fails with the reason when there is no template or one of them does not parse. */
bool chat_check(const struct chat *chat, struct error *err);

/* The text of "eos_token", "bos_token", "pad_token" and the like, or NULL. */
const char *chat_special_token(const struct chat *chat, const char *name);

struct chat_input {
    const json_t *messages;  /* an array of objects, whose null members the template will not see */
    const json_t *tools;     /* an array, or NULL */
    const json_t *variables; /* an object of extras (enable_thinking, documents), or NULL */
    bool add_generation_prompt;
    bool
        continue_final_message; /* end the prompt inside the last message, for the model to go on */
};

/* Appends the prompt, which is UTF-8. What the template refuses, by raise_exception or by failing
 * on the messages, is ERR_INVALID; passing a limit on work or size is ERR_TOO_LARGE. On failure
 * `out` is as it was. */
bool chat_render(const struct chat *chat, const struct chat_input *input, struct buffer *out,
                 struct error *err);
