/* refusal.h - what an HTTP error from the hub means to the user. */
#pragma once

#include <stdbool.h>

#include "base/error.h"

/* Absent headers are empty strings. */
struct refusal {
    const char *origin;
    long status;
    const char *code;    /* X-Error-Code */
    const char *message; /* X-Error-Message */
    const char *body;    /* its start */
    const char *token;   /* the one that was sent, or NULL */
    bool from_hub;       /* as opposed to a download host that it redirected to */
};

/* Fills `err` and returns false. */
bool refusal_explain(const struct refusal *refusal, struct error *err);

/* Adds a server's own words to the message, shortened, made safe to show and without `secret`,
 * which may be NULL. Returns false. */
bool refusal_quote(const char *words, const char *secret, struct error *err);

/* The same for a gated repository, however that came to light. */
bool refusal_gated(bool sent_token, struct error *err);

/* Whether the failure is transient, so that the same request may work later. */
bool refusal_is_passing(long status);
