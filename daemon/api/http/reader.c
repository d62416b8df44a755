#include "api/http/reader.h"

#include <string.h>

#include "api/http/http.h"

/* With headers and the framing of chunks, to which the parser sets no limit. */
#define MAX_REQUEST_BYTES (HTTP_MAX_BODY_BYTES + HTTP_MAX_BODY_BYTES / 8)

/* What the parser's callbacks return. */
enum {
    GO_ON = 0,
    STOP = -1,
};

/* ---- Refusals */

static int refuse(struct http_reader *reader, int status)
{
    struct error *err = &reader->error;
    if (status == HTTP_STATUS_PAYLOAD_TOO_LARGE)
        error_set(err, ERR_TOO_LARGE, "", "the request's body is larger than %s",
                  size_text(HTTP_MAX_BODY_BYTES).text);
    else if (status == HTTP_STATUS_EXPECTATION_FAILED)
        error_set(err, ERR_UNSUPPORTED, "", "the request's Expect header is not supported");
    else if (status == HTTP_STATUS_NOT_IMPLEMENTED)
        error_set(err, ERR_UNSUPPORTED, "", "the request's method is not supported");
    else if (HTTP_PARSER_ERRNO(&reader->parser) == HPE_HEADER_OVERFLOW)
        error_set(err, ERR_INVALID, "", "the request's headers are larger than %s",
                  size_text(HTTP_MAX_HEADER_BYTES).text);
    else if (HTTP_PARSER_ERRNO(&reader->parser) != HPE_OK)
        error_set(err, ERR_INVALID, "", "the request is not valid HTTP: %s",
                  http_errno_description(HTTP_PARSER_ERRNO(&reader->parser)));
    else
        error_set(err, ERR_INVALID, "",
                  "the request is not valid HTTP: its first line is not METHOD PATH HTTP/1.1");
    reader->state = READING_REFUSED;
    reader->status = status;
    return STOP;
}

/* ---- The head. Each part may arrive in several pieces. */

static int on_target(http_parser *parser, const char *bytes, size_t length)
{
    struct http_reader *reader = parser->data;
    buffer_append(&reader->target, bytes, length);
    return GO_ON;
}

static void end_value(struct http_reader *reader)
{
    struct buffer *headers = &reader->headers;
    if (!reader->in_value)
        return;
    while (headers->data[headers->length - 1] == ' ' || headers->data[headers->length - 1] == '\t')
        buffer_truncate(headers, headers->length - 1);
    buffer_append_byte(headers, '\0');
    reader->in_value = false;
}

/* The trailers of a chunked body come this way too. A proxy doesn't check them as it does headers,
 * so they are dropped. */
static bool is_past_head(const struct http_reader *reader)
{
    return reader->method != NULL;
}

static int on_name(http_parser *parser, const char *bytes, size_t length)
{
    struct http_reader *reader = parser->data;
    if (is_past_head(reader))
        return GO_ON;
    end_value(reader);
    buffer_append(&reader->headers, bytes, length);
    return GO_ON;
}

static int on_value(http_parser *parser, const char *bytes, size_t length)
{
    struct http_reader *reader = parser->data;
    if (is_past_head(reader))
        return GO_ON;
    if (!reader->in_value)
        buffer_append_byte(&reader->headers, '\0');
    reader->in_value = true;
    buffer_append(&reader->headers, bytes, length);
    return GO_ON;
}

const char *http_reader_header(const struct http_reader *reader, const char *name)
{
    const char *at = buffer_text(&reader->headers), *end = at + reader->headers.length;
    while (at < end) {
        const char *value = at + strlen(at) + 1;
        if (value < end && strcasecmp(at, name) == 0)
            return value;
        at = value < end ? value + strlen(value) + 1 : end;
    }
    return NULL;
}

static bool split_target(struct http_reader *reader)
{
    struct http_parser_url url;
    http_parser_url_init(&url);
    const char *target = buffer_text(&reader->target);
    if (http_parser_parse_url(target, reader->target.length, false, &url) != 0)
        return false;
    buffer_append(&reader->path, target + url.field_data[UF_PATH].off, url.field_data[UF_PATH].len);
    buffer_append(&reader->query, target + url.field_data[UF_QUERY].off,
                  url.field_data[UF_QUERY].len);
    return true;
}

static bool is_served(enum http_method method)
{
    return method == HTTP_GET || method == HTTP_POST || method == HTTP_HEAD || method == HTTP_PUT ||
           method == HTTP_DELETE;
}

static int on_head(http_parser *parser)
{
    struct http_reader *reader = parser->data;
    end_value(reader);
    reader->method = http_method_str(parser->method);
    reader->is_http_1_0 = parser->http_minor == 0;
    reader->keeps_alive = http_should_keep_alive(parser);
    const char *expectation = reader->is_http_1_0 ? NULL : http_reader_header(reader, "Expect");
    bool has_path = split_target(reader); /* which decides an error's form */
    if (!is_served(parser->method) && !cors_is_preflight(reader))
        return refuse(reader, HTTP_STATUS_NOT_IMPLEMENTED);
    if (parser->http_major != 1 || !has_path)
        return refuse(reader, HTTP_STATUS_BAD_REQUEST);
    if (http_reader_header(reader, "Content-Length") &&
        parser->content_length > HTTP_MAX_BODY_BYTES)
        return refuse(reader, HTTP_STATUS_PAYLOAD_TOO_LARGE);
    if (expectation && strcasecmp(expectation, "100-continue") != 0)
        return refuse(reader, HTTP_STATUS_EXPECTATION_FAILED);
    reader->awaits_continue = expectation != NULL;
    return GO_ON;
}

/* ---- The body */

static int on_chunk(http_parser *parser)
{
    struct http_reader *reader = parser->data;
    bool fits = parser->content_length <= HTTP_MAX_BODY_BYTES - reader->body.length;
    return fits ? GO_ON : refuse(reader, HTTP_STATUS_PAYLOAD_TOO_LARGE);
}

static int on_body(http_parser *parser, const char *bytes, size_t length)
{
    struct http_reader *reader = parser->data;
    buffer_append(&reader->body, bytes, length);
    return GO_ON;
}

/* The pause leaves the next request's bytes to the caller. */
static int on_end(http_parser *parser)
{
    struct http_reader *reader = parser->data;
    reader->state = READING_IS_WHOLE;
    http_parser_pause(parser, true);
    return GO_ON;
}

size_t http_reader_feed(struct http_reader *reader, const char *bytes, size_t size_bytes)
{
    static const http_parser_settings callbacks = {
        .on_url = on_target,
        .on_header_field = on_name,
        .on_header_value = on_value,
        .on_headers_complete = on_head,
        .on_chunk_header = on_chunk,
        .on_body = on_body,
        .on_message_complete = on_end,
    };
    size_t used =
        size_bytes ? http_parser_execute(&reader->parser, &callbacks, bytes, size_bytes) : 0;
    reader->received_bytes += used;
    if (reader->state == READING_GOES_ON && HTTP_PARSER_ERRNO(&reader->parser) != HPE_OK)
        refuse(reader, HTTP_STATUS_BAD_REQUEST);
    if (reader->state == READING_GOES_ON && reader->received_bytes > MAX_REQUEST_BYTES)
        refuse(reader, HTTP_STATUS_PAYLOAD_TOO_LARGE);
    return used;
}

void http_reader_reset(struct http_reader *reader)
{
    buffer_free(&reader->path);
    buffer_free(&reader->query);
    buffer_free(&reader->body);
    buffer_free(&reader->target);
    buffer_free(&reader->headers);
    *reader = (struct http_reader){.state = READING_GOES_ON};
    http_parser_set_max_header_size(HTTP_MAX_HEADER_BYTES);
    http_parser_init(&reader->parser, HTTP_REQUEST);
    reader->parser.data = reader;
}
