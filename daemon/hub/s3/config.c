#include "hub/s3/config.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/files/file.h"
#include "base/files/home.h"
#include "base/memory.h"
#include "base/os/environment.h"
#include "base/size.h"
#include "base/text/cstring.h"

#define SPACES " \t\r"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

/* ---- The files, which are INI with one level of indented settings */

struct reader {
    json_t *sections, *section;
    const char *parent; /* the last key that was not indented below another */
    size_t parent_indent;
};

/* In place. */
static char *trim(char *text, const char *dropped)
{
    text += strspn(text, dropped);
    for (size_t length = strlen(text); length > 0 && strchr(dropped, text[length - 1]); length--)
        text[length - 1] = '\0';
    return text;
}

/* Makes the member if there is none. NULL if the name is not UTF-8. */
static json_t *member_of(json_t *object, const char *name)
{
    if (!json_object_get(object, name))
        json_object_set_new(object, name, json_object());
    return json_object_get(object, name);
}

static bool read_line(struct reader *reader, char *line)
{
    size_t indent = strspn(line, SPACES);
    line = trim(line, SPACES);
    if (!*line || *line == '#' || *line == ';')
        return true;
    if (*line == '[' && strchr(line, ']')) {
        *strchr(line, ']') = '\0';
        reader->parent = NULL;
        reader->section = member_of(reader->sections, line + 1);
        return reader->section != NULL;
    }

    bool nested = reader->parent && indent > reader->parent_indent;
    if (nested && !strpbrk(line, "=:"))
        return true; /* It continues a value. None that lorad reads has several lines. */
    char *value = line;
    char *key = trim(strsep(&value, "=:"), SPACES);
    if (!value || !reader->section)
        return false;
    for (char *letter = key; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    char *name = nested ? xasprintf("%s.%s", reader->parent, key) : xstrdup(key);
    json_object_set_new(reader->section, name, json_text(trim(value, SPACES)));
    free(name);
    if (!nested) {
        reader->parent = key;
        reader->parent_indent = indent;
    }
    return true;
}

/* A file that is not there has no sections. The error never quotes a line, which may be a secret.
 */
static bool read_sections(const char *where, json_t *sections, struct error *err)
{
    char *path = expand_path(where);
    struct buffer text = {0};
    struct reader reader = {.sections = sections};
    bool ok = !path_is_file(path) || file_read(path, 16 * MIB, &text, err);
    char *rest = text.data;
    if (rest && text_starts_with(rest, BYTE_ORDER_MARK))
        rest += strlen(BYTE_ORDER_MARK);
    for (size_t number = 1; ok && rest; number++)
        ok = read_line(&reader, strsep(&rest, "\n")) ||
             fail(err, ERR_INVALID, "%s: line %zu is neither [SECTION] nor KEY = VALUE below one",
                  path, number);
    buffer_free(&text);
    free(path);
    return ok;
}

/* The config file says [profile NAME] and [services NAME], and the name may be in quotes. */
static void sort_section(struct aws_config *config, const char *title, json_t *section)
{
    const char *profile = strcmp(title, "default") == 0 ? title : text_after(title, "profile ");
    const char *services = text_after(title, "services ");
    if (!profile && !services)
        return;
    char *name = xstrdup(profile ? profile : services);
    json_object_set(profile ? config->profiles : config->services, trim(name, SPACES "\"'"),
                    section);
    free(name);
}

static bool read_files(struct aws_config *config, struct error *err)
{
    json_t *sections = json_object(), *section;
    bool ok = read_sections(variable_or("AWS_CONFIG_FILE", "~/.aws/config"), sections, err) &&
              read_sections(variable_or("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
                            config->credentials, err);
    const char *title;
    json_object_foreach (sections, title, section)
        sort_section(config, title, section);
    json_object_foreach (config->credentials, title, section)
        json_object_update(member_of(config->profiles, title), section);
    json_decref(sections);
    return ok;
}

/* ---- Settings */

const char *aws_setting(const char *variable_name, const json_t *section, const char *key)
{
    const char *value = json_string_value(json_object_get(section, key));
    value = value && *value ? value : NULL;
    return variable_name ? variable_or(variable_name, value) : value;
}

static bool is_on(const struct aws_config *config, const char *variable_name, const char *key)
{
    const char *value = aws_setting(variable_name, config->profile, key);
    return value && strcasecmp(value, "true") == 0;
}

bool aws_is_region(const char *text)
{
    return *text &&
           !text[strspn(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-")];
}

bool aws_config_read(struct aws_config *config, struct error *err)
{
    const char *chosen = variable_or("AWS_DEFAULT_PROFILE", variable("AWS_PROFILE"));
    *config = (struct aws_config){
        .profile_name = chosen ? chosen : "default",
        .profiles = json_object(),
        .credentials = json_object(),
        .services = json_object(),
    };
    if (!read_files(config, err))
        return false;
    config->profile = json_object_get(config->profiles, config->profile_name);
    if (chosen && !config->profile)
        return fail(err, ERR_INVALID, "AWS_PROFILE: neither of AWS's files has a profile '%s'",
                    chosen);
    const char *services = aws_setting(NULL, config->profile, "services");
    if (services && !json_object_get(config->services, services))
        return fail(err, ERR_INVALID, "AWS's config file has no section [services %s]", services);

    const char *region = aws_setting("AWS_DEFAULT_REGION", config->profile, "region");
    config->region = variable_or("AWS_REGION", region ? region : "us-east-1");
    return aws_is_region(config->region) ||
           fail(err, ERR_INVALID,
                "AWS_REGION, or the profile's region, is not a region's name such as us-east-1");
}

void aws_config_free(struct aws_config *config)
{
    json_decref(config->profiles);
    json_decref(config->credentials);
    json_decref(config->services);
}

/* ---- Endpoints */

const char *aws_own_endpoint(const struct aws_config *config, enum aws_service service)
{
    if (is_on(config, "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "ignore_configured_endpoint_urls"))
        return NULL;
    bool s3 = service == AWS_S3;
    const char *services = aws_setting(NULL, config->profile, "services");
    const char *places[] = {
        variable(s3 ? "AWS_ENDPOINT_URL_S3" : "AWS_ENDPOINT_URL_STS"),
        variable("AWS_ENDPOINT_URL"),
        s3 ? variable("S3_ENDPOINT_URL") : NULL,
        aws_setting(NULL, json_object_get(config->services, services),
                    s3 ? "s3.endpoint_url" : "sts.endpoint_url"),
        aws_setting(NULL, config->profile, "endpoint_url"),
    };
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (places[i])
            return places[i];
    return NULL;
}

char *aws_endpoint(const struct aws_config *config, enum aws_service service, const char *region)
{
    const char *own = aws_own_endpoint(config, service);
    if (own)
        return xmemdup(own, strlen(own) - text_ends_with(own, "/"));

    bool china = text_starts_with(region, "cn-");
    bool dual = is_on(config, "AWS_USE_DUALSTACK_ENDPOINT", "use_dualstack_endpoint");
    bool fips = is_on(config, "AWS_USE_FIPS_ENDPOINT", "use_fips_endpoint");
    const char *domain = china ? "amazonaws.com.cn" : "amazonaws.com";
    if (service == AWS_S3)
        return xasprintf("https://s3%s%s.%s.%s", fips ? "-fips" : "", dual ? ".dualstack" : "",
                         region, domain);
    if (dual)
        domain = china ? "api.amazonwebservices.com.cn" : "api.aws";
    /* GovCloud's ordinary STS is its FIPS one. */
    fips = fips && (dual || !text_starts_with(region, "us-gov-"));
    return xasprintf("https://sts%s.%s.%s", fips ? "-fips" : "", region, domain);
}
