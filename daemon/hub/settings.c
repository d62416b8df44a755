/* settings.c - the environment, read the way huggingface_hub reads it. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/files/file.h"
#include "base/files/home.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/os/environment.h"
#include "base/size.h"
#include "base/text/cstring.h"
#include "hub/hub.h"

enum {
    DEFAULT_STALL_MS = 10000,
    LONGEST_STALL_SECONDS = 86400,
    DEFAULT_RETRIES = 5,
    DEFAULT_BACKOFF_MS = 1000,
};

static bool is_true(const char *value)
{
    static const char *const spellings[] = {"1", "on", "yes", "true"};
    for (size_t i = 0; i < COUNT_OF(spellings); i++)
        if (strcasecmp(value, spellings[i]) == 0)
            return true;
    return false;
}

/* Copies without the white space at either end. */
static bool store(char *out, size_t capacity, const char *value, const char *what,
                  struct error *err)
{
    while (isspace((unsigned char)*value))
        value++;
    size_t length = strlen(value);
    while (length > 0 && isspace((unsigned char)value[length - 1]))
        length--;
    if (length >= capacity)
        return fail(err, ERR_INVALID, "%s is longer than %zu bytes", what, capacity - 1);
    snprintf(out, capacity, "%.*s", (int)length, value);
    return true;
}

/* `chosen`, or else `name` in HF_HOME. The caller frees the result. */
static char *locate(const char *chosen, const char *name)
{
    char *usual_home = path_join(variable_or("XDG_CACHE_HOME", "~/.cache"), "huggingface");
    char *usual = path_join(variable_or("HF_HOME", usual_home), name);
    char *path = expand_path(chosen ? chosen : usual);
    free(usual);
    free(usual_home);
    return path;
}

static bool read_endpoint(struct hub_settings *out, struct error *err)
{
    char *endpoint = out->endpoint;
    if (!store(endpoint, sizeof out->endpoint, variable_or("HF_ENDPOINT", "https://huggingface.co"),
               "HF_ENDPOINT", err))
        return false;
    for (size_t length = strlen(endpoint); length > 0 && endpoint[length - 1] == '/'; length--)
        endpoint[length - 1] = '\0';
    if (strncasecmp(endpoint, "https://", 8) != 0 && strncasecmp(endpoint, "http://", 7) != 0)
        return fail(err, ERR_INVALID, "HF_ENDPOINT must be an https:// or http:// address");
    return true;
}

static bool read_cache_folder(struct hub_settings *out, struct error *err)
{
    char *path = locate(variable_or("HF_HUB_CACHE", variable("HUGGINGFACE_HUB_CACHE")), "hub");
    bool ok = store(out->cache_folder, sizeof out->cache_folder, path, "the cache's path", err);
    free(path);
    return ok;
}

static bool read_token(struct hub_settings *out, struct error *err)
{
    if (is_true(variable_or("HF_HUB_DISABLE_IMPLICIT_TOKEN", "")))
        return true;
    if (variable("HF_OIDC_RESOURCE"))
        log_warning("HF_OIDC_RESOURCE is not supported; give the hub's token as HF_TOKEN");
    const char *token = variable_or("HF_TOKEN", variable("HUGGING_FACE_HUB_TOKEN"));
    if (token)
        return store(out->token, sizeof out->token, token, "HF_TOKEN", err);

    char *path = locate(variable("HF_TOKEN_PATH"), "token");
    struct buffer content = {0};
    bool ok = !path_is_file(path) ||
              (file_read(path, 64 * KIB, &content, err) &&
               store(out->token, sizeof out->token, buffer_text(&content), path, err));
    buffer_free(&content);
    free(path);
    return ok;
}

static bool read_certificates(struct hub_settings *out, struct error *err)
{
    const char *file = variable_or(
        "SSL_CERT_FILE", variable_or("REQUESTS_CA_BUNDLE", variable_or("CURL_CA_BUNDLE", "")));
    const char *folder = variable_or("SSL_CERT_DIR", "");
    if (path_is_folder(file)) {
        folder = file;
        file = "";
    }
    return store(out->ca_file, sizeof out->ca_file, file, "the CA file's path", err) &&
           store(out->ca_folder, sizeof out->ca_folder, folder, "the CA folder's path", err);
}

static bool read_timeout(const char *name, uint32_t *out_ms, struct error *err)
{
    const char *text = variable(name);
    if (!text)
        return true;
    char *end = NULL;
    double seconds = strtod(text, &end);
    if (*end != '\0' || !(seconds >= 0.001))
        return fail(err, ERR_INVALID, "%s must be a positive number of seconds, not '%s'", name,
                    text);
    *out_ms = (uint32_t)(1000 * MIN(seconds, LONGEST_STALL_SECONDS));
    return true;
}

bool hub_transfer_settings_from_environment(struct hub_settings *out, struct error *err)
{
    *out = (struct hub_settings){
        .stall_ms = DEFAULT_STALL_MS,
        .retries = DEFAULT_RETRIES,
        .backoff_ms = DEFAULT_BACKOFF_MS,
    };
    return read_certificates(out, err) &&
           read_timeout("HF_HUB_DOWNLOAD_TIMEOUT", &out->stall_ms, err);
}

bool hub_settings_from_environment(struct hub_settings *out, struct error *err)
{
    if (!hub_transfer_settings_from_environment(out, err))
        return false;
    out->offline = is_true(variable_or("HF_HUB_OFFLINE", variable_or("TRANSFORMERS_OFFLINE", "")));
    out->lookup_stall_ms = out->stall_ms;
    return read_endpoint(out, err) && read_cache_folder(out, err) && read_token(out, err) &&
           read_timeout("HF_HUB_ETAG_TIMEOUT", &out->lookup_stall_ms, err);
}
