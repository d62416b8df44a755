/* parts.h - the inside of a chat, which chat.c sets up and render.c uses. */
#pragma once

#include "text/chat/chat.h"
#include "text/jinja/jinja.h"

/* transformers picks among named templates by these two names alone. */
enum chat_purpose {
    CHAT_DEFAULT,
    CHAT_TOOL_USE,
    CHAT_PURPOSES,
};

struct chat_template {
    struct buffer source;
    bool present;
    struct jinja *parsed;
    struct error problem; /* why one that is present is not parsed */
};

struct chat {
    struct chat_template templates[CHAT_PURPOSES];
    json_t *special_tokens; /* from names such as "eos_token" to strings */
};

/* The template for a request. Fails when there is none or it did not parse. */
bool chat_choose(const struct chat *chat, bool has_tools, const struct jinja **out,
                 struct error *err);
