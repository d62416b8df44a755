#include "hub/http/url.h"

#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/memory.h"
#include "base/text/cstring.h"

char *url_escape(const char *text, bool keep_slashes)
{
    struct buffer out = {0};
    for (;;) {
        size_t length = strcspn(text, keep_slashes ? "/" : "");
        char *part = length ? curl_easy_escape(NULL, text, (int)length) : NULL;
        buffer_append_text(&out, part ? part : "");
        curl_free(part);
        if (text[length] == '\0')
            return buffer_take(&out);
        buffer_append_byte(&out, '/');
        text += length + 1;
    }
}

char *url_follow(const char *base, const char *reference)
{
    CURLU *url = curl_url();
    char *target = NULL;
    bool ok = url && !curl_url_set(url, CURLUPART_URL, base, 0) &&
              !curl_url_set(url, CURLUPART_URL, reference, 0) &&
              !curl_url_get(url, CURLUPART_URL, &target, 0);
    ok = ok && (text_starts_with(target, "https:") ||
                (text_starts_with(target, "http:") && strncasecmp(base, "http:", 5) == 0));
    char *result = ok ? xstrdup(target) : NULL;
    curl_free(target);
    curl_url_cleanup(url);
    return result;
}

char *url_origin(const char *text)
{
    CURLU *url = curl_url();
    char *scheme = NULL, *host = NULL, *port = NULL;
    bool ok = url && !curl_url_set(url, CURLUPART_URL, text, 0) &&
              !curl_url_get(url, CURLUPART_SCHEME, &scheme, 0) &&
              !curl_url_get(url, CURLUPART_HOST, &host, 0) &&
              !curl_url_get(url, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT);
    char *origin = ok ? xasprintf("%s://%s:%s", scheme, host, port) : NULL;
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(url);
    return origin;
}

char *url_next_link(const char *header)
{
    for (const char *start = strchr(header, '<'); start; start = strchr(start + 1, '<')) {
        const char *end = strchr(start, '>');
        if (!end)
            break;
        char *parameters = xmemdup(end, strcspn(end, "<"));
        bool is_next = strcasestr(parameters, "rel=\"next\"") || strcasestr(parameters, "rel=next");
        free(parameters);
        if (is_next)
            return xmemdup(start + 1, (size_t)(end - start - 1));
    }
    return NULL;
}
