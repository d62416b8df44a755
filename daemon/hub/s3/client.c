#include "hub/s3/client.h"

#include <expat.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/files/home.h"
#include "base/memory.h"
#include "hub/http/url.h"

bool aws_client_open(struct aws_client *client, const struct aws_config *config, const char *url,
                     const char *endpoint_variable, const struct hub_request *request,
                     struct error *err)
{
    struct hub_settings *settings = &client->settings;
    client->http = (struct hub_client){0};
    if (!hub_transfer_settings_from_environment(settings, err))
        return false;
    const char *bundle = aws_setting("AWS_CA_BUNDLE", config->profile, "ca_bundle");
    if (bundle) {
        char *path = expand_home(bundle);
        snprintf(settings->ca_file, sizeof settings->ca_file, "%s", path);
        free(path);
    }

    char *origin = url_origin(url);
    snprintf(settings->endpoint, sizeof settings->endpoint, "%s", origin ? origin : "");
    free(origin);
    if (!*settings->endpoint ||
        (strncasecmp(url, "https://", 8) != 0 && strncasecmp(url, "http://", 7) != 0))
        return fail(err, ERR_INVALID, "%s must be an https:// or http:// address",
                    endpoint_variable);
    if (!hub_client_open(&client->http, settings, request, err))
        return false;
    client->http.endpoint_variable = endpoint_variable;
    client->http.ca_variable = "AWS_CA_BUNDLE";
    client->http.refuses_redirects = true;
    return true;
}

void aws_client_sign(struct aws_client *client, const struct aws_key *key, const char *region,
                     const char *service)
{
    CURL *easy = client->http.easy;
    bool signs = *key->id;
    char *scope = xasprintf("aws:amz:%s:%s", region, service);
    curl_easy_setopt(easy, CURLOPT_AWS_SIGV4, signs ? scope : NULL);
    curl_easy_setopt(easy, CURLOPT_USERNAME, signs ? key->id : NULL);
    curl_easy_setopt(easy, CURLOPT_PASSWORD, signs ? key->secret : NULL);
    free(scope);
    hub_client_drop_headers(&client->http);
    if (*key->session_token)
        hub_client_add_header(&client->http, "x-amz-security-token", key->session_token);
}

/* ---- Answers */

struct search {
    XML_Parser parser;
    const char *element;
    bool inside;
    struct buffer text;
};

static void on_start(void *context, const char *name, const char **attributes)
{
    (void)attributes;
    struct search *search = context;
    search->inside |= strcmp(name, search->element) == 0;
}

static void on_text(void *context, const char *text, int length)
{
    struct search *search = context;
    if (search->inside)
        buffer_append(&search->text, text, length);
}

static void on_end(void *context, const char *name)
{
    (void)name;
    struct search *search = context;
    if (search->inside)
        XML_StopParser(search->parser, XML_FALSE);
}

char *aws_xml_text(const char *xml, const char *element)
{
    struct search search = {XML_ParserCreate(NULL), .element = element};
    XML_SetUserData(search.parser, &search);
    XML_SetElementHandler(search.parser, on_start, on_end);
    XML_SetCharacterDataHandler(search.parser, on_text);
    XML_Parse(search.parser, xml, (int)strlen(xml), XML_TRUE);
    XML_ParserFree(search.parser);

    /* Servers may put a value on a line of its own. */
    const char *start = buffer_text(&search.text) + strspn(buffer_text(&search.text), " \t\n");
    size_t length = strlen(start);
    while (length > 0 && strchr(" \t\n", start[length - 1]))
        length--;
    char *text = xmemdup(start, length);
    buffer_free(&search.text);
    return text;
}

/* The document's other elements repeat the request, with its session token. */
bool aws_quote_error(const char *xml, const char *secret, struct error *err)
{
    char *code = aws_xml_text(xml, "Code"), *message = aws_xml_text(xml, "Message");
    char *words = xasprintf("%s%s%s", code, *code && *message ? ": " : "", message);
    refusal_quote(words, secret, err);
    free(words);
    free(message);
    free(code);
    return false;
}
