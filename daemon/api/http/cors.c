#include "api/http/cors.h"

#include <string.h>
#include <strings.h>

#include "api/http/reader.h"

#define PREFLIGHT_KEPT_S 600
#define JSON_TYPE "application/json"

/* Those of header names, and of the commas between them. */
#define NAME_LIST_CHARACTERS \
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789!#$%&'*+-.^_`|~, "

/* The operator's entry for the request's origin, so that no reply repeats the client's text. */
static const char *find_origin(const struct cors_rules *rules, const struct http_reader *request)
{
    const char *origin = http_reader_header(request, "Origin"), *any = NULL;
    for (char *const *entry = rules->origins; origin && entry && *entry; entry++) {
        if (strcmp(*entry, origin) == 0)
            return *entry;
        if (strcmp(*entry, "*") == 0)
            any = *entry;
    }
    return any;
}

bool cors_is_preflight(const struct http_reader *request)
{
    return request->method && strcmp(request->method, "OPTIONS") == 0 &&
           http_reader_header(request, "Origin") &&
           http_reader_header(request, "Access-Control-Request-Method");
}

bool cors_allows(const struct cors_rules *rules, const struct http_reader *request)
{
    return find_origin(rules, request) != NULL;
}

bool cors_is_unasked_post(const struct cors_rules *rules, const struct http_reader *request)
{
    const char *type = http_reader_header(request, "Content-Type");
    const char *site = http_reader_header(request, "Sec-Fetch-Site");
    return strcmp(request->method, "POST") == 0 && http_reader_header(request, "Origin") &&
           !cors_allows(rules, request) && !(site && strcmp(site, "same-origin") == 0) &&
           !(type && strncasecmp(type, JSON_TYPE, strlen(JSON_TYPE)) == 0);
}

/* The headers are named one by one, because "*" does not cover Authorization. */
static void append_permissions(struct buffer *out, const struct http_reader *request)
{
    const char *names = http_reader_header(request, "Access-Control-Request-Headers");
    buffer_printf(out,
                  "Access-Control-Allow-Methods: GET, HEAD, POST, PUT, DELETE\r\n"
                  "Access-Control-Max-Age: %d\r\n",
                  PREFLIGHT_KEPT_S);
    if (names && !names[strspn(names, NAME_LIST_CHARACTERS)])
        buffer_printf(out, "Access-Control-Allow-Headers: %s\r\n", names);
}

static void append_exposed(struct buffer *out, const struct buffer *others)
{
    buffer_append_text(out, "Access-Control-Expose-Headers: Date");
    for (const char *line = buffer_text(others); *line; line = strchr(line, '\n') + 1)
        buffer_printf(out, ", %.*s", (int)strcspn(line, ":"), line);
    buffer_append_text(out, "\r\n");
}

void cors_append_headers(struct buffer *out, const struct cors_rules *rules,
                         const struct http_reader *request, const struct buffer *others)
{
    if (rules->origins) /* or a cache could give one origin's reply to another */
        buffer_append_text(out, "Vary: Origin\r\n");
    const char *origin = find_origin(rules, request);
    if (!origin)
        return;
    buffer_printf(out, "Access-Control-Allow-Origin: %s\r\n", origin);
    if (rules->allows_credentials && strcmp(origin, "*") != 0)
        buffer_append_text(out, "Access-Control-Allow-Credentials: true\r\n");
    if (cors_is_preflight(request))
        append_permissions(out, request);
    else
        append_exposed(out, others);
}
