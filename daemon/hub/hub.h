/* hub.h - files from the Hugging Face hub, kept in the standard Hugging Face cache.
 *
 * huggingface_hub can use what is written here, and the reverse. Any number of threads and
 * processes may fetch at once, and each file is downloaded by one of them.
 */
#pragma once

#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* ---- Sources */

struct hub_source {
    char repository[200]; /* "ORG/NAME", or "NAME" */
    char subfolder[512];  /* empty for the top; no slash at either end */
    char revision[256];   /* branch, tag or commit; "main" unless given */
};

/* ORG/NAME[/SUBFOLDER][@REVISION], or NAME[@REVISION] with `allow_bare_name`. Anything else is
 * ERR_INVALID, and so is what can only be a path ("/x", "./x", "../x", "~/x"). */
bool hub_source_parse(const char *text, bool allow_bare_name, struct hub_source *out,
                      struct error *err);

/* The form that hub_source_parse reads, without "@main". Returned by value, for use as
 * hub_source_text(&source).text in a call. */
struct hub_source_text {
    char text[sizeof(struct hub_source)];
};
struct hub_source_text hub_source_text(const struct hub_source *source);

/* Forty lower-case hex digits, or 64 in a repository that uses SHA-256. */
bool hub_is_commit(const char *revision);

#define HUB_COMMIT_BYTES 65

/* ---- Settings */

/* Plain data, with nothing to free. An empty string is "unset". Proxies are libcurl's own:
 * https_proxy, http_proxy, all_proxy and no_proxy. */
struct hub_settings {
    char endpoint[512];
    char cache_folder[PATH_MAX];
    char token[2048];
    char ca_file[PATH_MAX];
    char ca_folder[PATH_MAX];
    bool offline;
    uint32_t stall_ms;        /* the longest silence, connecting included */
    uint32_t lookup_stall_ms; /* the same for revisions and listings */
    uint32_t retries;         /* of one request that gets no further */
    uint32_t backoff_ms;      /* the first wait; it doubles up to eight times this */
};

/* Reads the variables that docs/hub.md lists, and the token file. Call it where a fetch is about
 * to start, so that a new login counts without a restart. */
bool hub_settings_from_environment(struct hub_settings *out, struct error *err);

/* Only the certificates, the timeout and the retries, for a server that is not the hub. */
bool hub_transfer_settings_from_environment(struct hub_settings *out, struct error *err);

/* ---- Choosing files */

struct hub_file {
    const char *path;    /* below the subfolder, such as "config.json" or "onnx/model.onnx" */
    uint64_t size_bytes; /* 0 when unknown */
    bool wanted;

    /* A selector that has to read a wanted file sets `needs_copy` and succeeds. It is then called
     * again, with the path of the file in `copy`. */
    bool needs_copy;
    const char *copy;
};

/* Sees every file at or below the source's subfolder, sorted by path, and sets `wanted` on those to
 * fetch. It fails when something it needs is not there: that is also how an incomplete snapshot in
 * the cache is recognised. It may be called more than once in a fetch. */
typedef bool hub_selector(struct hub_file *files, size_t count, void *context, struct error *err);

/* For selectors: marks the file of that path, and says whether there is one. */
bool hub_want(struct hub_file *files, size_t count, const char *path);

/* The same for a file that the selector has to read. Returns its `copy`, once there is one. */
const char *hub_want_copy(struct hub_file *files, size_t count, const char *path);

/* A base model: config.json, generation_config.json, model.safetensors or an index with the shards
 * that it names, the tokenizer and chat templates. */
hub_selector hub_select_model;

/* The same without the weights, for a model whose weights are made up. */
hub_selector hub_select_model_without_weights;

/* config.json alone. */
hub_selector hub_select_config;

/* ---- Fetching */

struct hub_request {
    struct hub_source source;
    hub_selector *select;
    void *select_context;

    /* The rest is optional. */
    const char *token; /* used instead of the settings' token */
    bool needs_latest; /* the cache must not say what a branch or tag means when the hub can't */
    bool is_urgent;    /* a client waits for it, so no long wait is kept */

    /* Called often, on the fetching thread, over the files that the cache lacks. Never called when
     * it lacks none. progress_report in base/cli/progress.h fits. */
    void (*progress)(void *context, uint64_t done_bytes, uint64_t total_bytes);
    void *progress_context;

    /* Called with `progress_context` before a wait for a retry, with a sentence that says how long
     * and why, and after it with NULL. */
    void (*waiting)(void *context, const char *notice);

    /* Set it from any thread or a signal handler, and the fetch ends with ERR_CANCELLED in a
     * fraction of a second. A later fetch resumes. Without it, no long wait is kept. */
    const atomic_bool *cancel;
};

struct hub_snapshot {
    char folder[PATH_MAX]; /* includes the subfolder; holds links, maybe to unwanted files too */
    char commit[HUB_COMMIT_BYTES];
    uint64_t downloaded_bytes;
};

/* Resolves the revision once, and blocks until every wanted file of that commit is in the cache.
 * A source that names a commit whose files are cached uses no network. If the hub cannot be
 * reached or rejects the settings' token, a complete cached snapshot is used with a warning.
 *
 *   ERR_NOT_FOUND     no such repository, revision or subfolder
 *   ERR_UNAUTHORIZED  a bad token, or no token for what may be a private repository
 *   ERR_FORBIDDEN     gated, disabled, or beyond the token's rights
 *   ERR_UNAVAILABLE   offline and not cached, or past the account's quota
 *   ERR_OVERLOADED    still rate-limited after the retries
 *   ERR_NETWORK, ERR_TIMEOUT, ERR_CORRUPT, ERR_DISK_FULL, ERR_IO, ERR_CANCELLED, or the selector's
 *
 * The message starts with the source, and never holds a token. */
bool hub_fetch(const struct hub_settings *settings, const struct hub_request *request,
               struct hub_snapshot *out, struct error *err);

/* Whether the token, or with "" an anonymous caller, can read a JSON file of the source now. It
 * uses neither the cache nor the daemon's own token. The errors are hub_fetch's. */
bool hub_check_readable(const char *source, const char *json_file, const char *token,
                        struct error *err);
