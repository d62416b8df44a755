#include "app/options/foreign/flags.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "app/options/foreign/translation.h"
#include "base/cli/arguments.h"
#include "base/files/file.h"
#include "base/memory.h"
#include "base/os/environment.h"
#include "base/text/cstring.h"
#include "hub/s3/s3.h"

#define VLLM_PORT "8000"
#define LORAX_PORT "3000"

/* As arguments_next, with '_' standing for '-' in a name, as vLLM allows. */
static bool next_argument(struct arguments *walk, struct argument *out)
{
    if (!arguments_next(walk, out))
        return false;
    for (char *letter = out->name; (letter = strchr(letter, '_'));)
        *letter = '-';
    return true;
}

static bool has_flag(char **arguments, const char *name)
{
    struct argument argument;
    for (struct arguments walk = {.next = arguments}; next_argument(&walk, &argument);)
        if (strcmp(argument.name, name) == 0)
            return true;
    return false;
}

/* ---- One flag */

static bool is_harmless(const struct foreign_flag *flag, const char *value)
{
    for (const char *word = flag->harmless; word && *word; word += *word == '|') {
        size_t length = strcspn(word, "|");
        if (length == strlen(value) && strncasecmp(word, value, length) == 0)
            return true;
        word += length;
    }
    return false;
}

static bool translate_value(struct translation *translation, const struct foreign_flag *flag,
                            const char *value, struct error *err)
{
    return is_harmless(flag, value) || flag->translate(translation, flag, value, err);
}

static bool translate_flag(struct translation *translation, const struct foreign_flag *flag,
                           const struct argument *argument, struct arguments *walk,
                           struct error *err)
{
    const char *value = flag->arity == TAKES_NONE
                            ? argument->attached
                            : arguments_value(walk, argument, VALUE_IS_NO_OPTION);
    if (!value && (flag->arity == TAKES_ONE || flag->arity == TAKES_MANY))
        return fail(err, ERR_INVALID, "%s needs a value", flag->name);

    bool ok = translate_value(translation, flag, value ? value : "true", err);
    while (ok && flag->arity == TAKES_MANY && (value = arguments_take(walk, VALUE_IS_NO_OPTION)))
        ok = translate_value(translation, flag, value, err);
    return ok || fail_context(err, "%s", flag->name);
}

static const struct foreign_flag *find_flag(const char *name)
{
    for (size_t i = 0; i < foreign_flag_count + vllm_tuning_flag_count; i++) {
        const struct foreign_flag *flag =
            i < foreign_flag_count ? &foreign_flags[i] : &vllm_tuning_flags[i - foreign_flag_count];
        if (strcmp(name, flag->name) == 0)
            return flag;
    }
    return NULL;
}

bool foreign_takes_truth(const char *name)
{
    const struct foreign_flag *flag = find_flag(name);
    return flag && (flag->arity == TAKES_NONE || flag->arity == TAKES_OPTIONAL ||
                    flag->in_environment); /* LoRAX's switches take a value */
}

/* vLLM takes one member of a flag's JSON as --FLAG.MEMBER VALUE, and -O3 for an optimization level.
 * Both are rewritten as the plain flag. */
static const struct foreign_flag *find_short_form(struct argument *argument)
{
    if (text_starts_with(argument->name, "-O")) {
        if (!argument->attached && argument->text[2])
            argument->attached = argument->text + 2;
        return find_flag("--optimization-level");
    }
    char *name = xmemdup(argument->name, strcspn(argument->name, "."));
    const struct foreign_flag *flag = find_flag(name);
    free(name);
    bool ignores_value = flag && (flag->translate == not_needed || flag->translate == not_there);
    return ignores_value ? flag : NULL;
}

/* Each of vLLM's switches has an opposite, such as --no-enforce-eager. */
static const struct foreign_flag *find_opposite(const struct argument *argument)
{
    if (!text_starts_with(argument->name, "--no-") || argument->attached)
        return NULL;
    char *name = xasprintf("--%s", argument->name + strlen("--no-"));
    const struct foreign_flag *flag = find_flag(name);
    free(name);
    return flag && (flag->arity == TAKES_NONE || flag->arity == TAKES_OPTIONAL) ? flag : NULL;
}

/* lorad's own options are passed on in its own spelling. A word with one dash may also be a key. */
static bool pass_through(struct translation *translation, const struct argument *argument,
                         struct error *err)
{
    if (!text_starts_with(argument->name, "--"))
        text_list_add(translation->native, "%s", argument->text);
    else if (strchr(argument->name, '.'))
        return fail(err, ERR_UNSUPPORTED, "%.*s: give the flag before the dot its whole JSON",
                    (int)strcspn(argument->text, "="), argument->text);
    else
        text_list_add(translation->native, "%s%s", argument->name, strchrnul(argument->text, '='));
    return true;
}

static bool translate_argument(struct translation *translation, struct argument *argument,
                               struct arguments *walk, struct error *err)
{
    const struct foreign_flag *flag = find_flag(argument->name),
                              *opposite = find_opposite(argument);
    flag = flag ? flag : find_short_form(argument);
    if (!flag && !opposite)
        return pass_through(translation, argument, err);
    if (flag && !translate_flag(translation, flag, argument, walk, err))
        return false;
    if (!flag && opposite->translate == rename_flag)
        rename_flag(translation, opposite, "false", err);
    else if (!flag && !is_harmless(opposite, "false"))
        text_list_add(translation->notices, "%s is not needed: %s", argument->text, opposite->text);

    /* A stray value would otherwise join an earlier list, such as that of the keys. */
    const char *stray = arguments_take(walk, VALUE_IS_NO_OPTION);
    return !stray ||
           fail(err, ERR_INVALID, "unexpected argument '%s' after %s", stray, argument->name);
}

static bool translate_arguments(struct translation *translation, char **arguments,
                                struct error *err)
{
    struct argument argument;
    for (struct arguments walk = {.next = arguments}; next_argument(&walk, &argument);) {
        if (walk.only_operands)
            return fail(err, ERR_INVALID, "unexpected argument '%s' after --", argument.text);
        if (!translate_argument(translation, &argument, &walk, err))
            return false;
    }
    return true;
}

/* ---- LoRAX's variables */

static bool is_address(const char *text)
{
    struct in6_addr address;
    return inet_pton(AF_INET, text, &address) == 1 || inet_pton(AF_INET6, text, &address) == 1;
}

static bool translate_variables(struct translation *translation, char **arguments,
                                struct error *err)
{
    for (size_t i = 0; i < foreign_flag_count; i++) {
        const struct foreign_flag *flag = &foreign_flags[i];
        if (!flag->in_environment || has_flag(arguments, flag->name))
            continue;
        char name[64];
        snprintf(name, sizeof name, "%s", flag->name + strlen("--"));
        for (char *letter = name; *letter; letter++)
            *letter = *letter == '-' ? '_' : (char)toupper(*letter);
        const char *value = variable(name);

        /* Shells and containers set HOSTNAME to the machine's name, which LoRAX ignores too. */
        if (!value || (flag->part == PART_HOST && !is_address(value)))
            continue;
        if (!translate_value(translation, flag, value, err))
            return fail_context(err, "%s", name);
    }
    return true;
}

/* ---- What follows from all the flags together */

static bool has_option(const struct translation *translation, const char *flag, const char *name)
{
    return has_flag(translation->native->items, flag) || variable(name);
}

static void add_model(const struct translation *translation)
{
    const char *model = translation->parts[PART_MODEL];
    const char *revision = translation->parts[PART_REVISION];
    if (!model && revision)
        model = variable("LORAD_MODEL");
    if (!model)
        return;
    if (!revision || path_is_folder(model)) {
        text_list_add(translation->native, "--model=%s", model);
        return;
    }
    text_list_add(translation->native, "--model=%s@%s", model, revision);
    if (!has_option(translation, "--served-model-name", "LORAD_SERVED_MODEL_NAME"))
        text_list_add(translation->native, "--served-model-name=%s", model);
}

static bool check_tokenizer(const struct translation *translation, struct error *err)
{
    const char *tokenizer = translation->parts[PART_TOKENIZER];
    const char *model = translation->parts[PART_MODEL];
    const char *wanted = translation->parts[PART_TOKENIZER_REVISION];
    const char *revision = translation->parts[PART_REVISION];
    if (wanted && strcmp(wanted, revision ? revision : "main") != 0)
        return fail(
            err, ERR_UNSUPPORTED,
            "--tokenizer-revision: '%s' is not supported: the tokenizer is that of --revision",
            wanted);
    return !tokenizer || (model && strcmp(tokenizer, model) == 0) ||
           fail(err, ERR_UNSUPPORTED,
                "--tokenizer: '%s' is not supported: the tokenizer is the model's own", tokenizer);
}

static void add_address(const struct translation *translation)
{
    const char *host = translation->parts[PART_HOST], *port = translation->parts[PART_PORT];
    if (translation->parts[PART_SOCKET]) { /* In vLLM it overrides the address. */
        text_list_add(translation->native, "--socket=%s", translation->parts[PART_SOCKET]);
        return;
    }
    bool placed = has_option(translation, "--socket", "LORAD_SOCKET") ||
                  has_option(translation, "--listen", "LORAD_LISTEN");
    if (has_flag(translation->native->items, "--listen") ||
        (!host && !port && (placed || translation->origin == FROM_LORAD)))
        return;
    if (!port)
        port = translation->origin == FROM_LORAX ? LORAX_PORT : VLLM_PORT;
    if (!host && (has_option(translation, "--api-key", "LORAD_API_KEY") ||
                  has_option(translation, "--no-auth", "LORAD_NO_AUTH")))
        host = "0.0.0.0";
    if (!host) {
        host = "127.0.0.1";
        text_list_add(translation->notices,
                      "only this machine can reach port %s; to open it to others, give --api-key, "
                      "or --no-auth to let anyone in",
                      port);
    }
    bool is_ipv6 = strchr(host, ':') && *host != '[';
    text_list_add(translation->native, "--listen=%s%s%s:%s", is_ipv6 ? "[" : "", host,
                  is_ipv6 ? "]" : "", port);
}

/* A command line uses the same GPUs as under its own server: for vLLM as many as it names, and for
 * LoRAX all of them unless it gives a number. */
static bool add_layout(const struct translation *translation, struct error *err)
{
    const char *shards = translation->parts[PART_SHARDS];
    const char *sharded = translation->parts[PART_SHARDED];
    bool unsharded = sharded && strcasecmp(sharded, "false") == 0;
    if (sharded && !unsharded && strcasecmp(sharded, "true") != 0)
        return fail(err, ERR_INVALID, "--sharded: '%s' is not true or false", sharded);
    if (shards)
        text_list_add(translation->native, "--num-shard=%s", shards);
    bool counted = has_option(translation, "--num-shard", "LORAD_NUM_SHARD");
    if (unsharded && !counted)
        text_list_add(translation->native, "--num-shard=1");
    if (sharded && !unsharded && !counted)
        text_list_add(translation->notices,
                      "--sharded true is not needed: the model is split as far as it must be to "
                      "fit, and the other GPUs are replicas; --num-shard splits it further");

    bool bounded = shards || unsharded || translation->origin == FROM_VLLM ||
                   (translation->origin == FROM_LORAX && counted);
    if (bounded && !has_option(translation, "--replicas", "LORAD_REPLICAS"))
        text_list_add(translation->native, "--replicas=1");
    return true;
}

/* The last value of one of lorad's own options, or NULL. */
static const char *option_value(const struct translation *translation, const char *flag,
                                const char *name)
{
    const char *value = variable(name);
    struct argument argument;
    for (struct arguments walk = {.next = translation->native->items};
         next_argument(&walk, &argument);)
        if (strcmp(argument.name, flag) == 0)
            value = arguments_value(&walk, &argument, VALUE_IS_NO_LONG_OPTION);
    return value;
}

/* Here an id such as "bucket/prefix" is a repository on the hub, which anyone may have made. */
static bool check_adapter_source(const struct translation *translation, struct error *err)
{
    const char *own = translation->parts[PART_ADAPTER_SOURCE];
    const char *requests = translation->parts[PART_DEFAULT_ADAPTER_SOURCE];
    const char *glob = option_value(translation, "--auto-import", "LORAD_AUTO_IMPORT");
    requests = requests ? requests : own;
    if (requests && strcmp(requests, "hub") != 0 && glob && !s3_is_source(glob))
        return fail(err, ERR_INVALID,
                    "the adapters' source is '%s', but --auto-import '%s' would fetch their ids "
                    "from the hub; give a glob that starts with s3://, or none",
                    requests, glob);

    for (size_t i = 0; own && i < translation->preloaded.count; i++) {
        const char *id = translation->preloaded.items[i];
        if (strcmp(own, "s3") == 0 && !s3_is_source(id))
            return fail(err, ERR_INVALID, "--adapter-source s3: write '%s' as s3://BUCKET/PREFIX",
                        id);
        if (strcmp(own, "local") == 0 && !path_exists(id))
            return fail(err, ERR_INVALID, "--adapter-source local: there is no folder '%s'", id);
    }
    return true;
}

static void add_consequences(const struct translation *translation)
{
    const char *key = variable("VLLM_API_KEY");
    if (key && !has_option(translation, "--api-key", "LORAD_API_KEY") &&
        !has_option(translation, "--no-auth", "LORAD_NO_AUTH"))
        text_list_add(translation->native, "--api-key=%s", key);
    add_model(translation);
    add_address(translation);

    if (variable("VLLM_ALLOW_RUNTIME_LORA_UPDATING") &&
        !has_option(translation, "--admin-key", "LORAD_ADMIN_KEY"))
        text_list_add(translation->notices, "/v1/load_lora_adapter works on the Unix socket; over "
                                            "TCP it needs --admin-key");
    if (translation->origin != FROM_LORAX)
        return;
    if (!has_option(translation, "--generation-config", "LORAD_GENERATION_CONFIG"))
        text_list_add(translation->native, "--generation-config=lorax");
    if (!has_option(translation, "--auto-import", "LORAD_AUTO_IMPORT"))
        text_list_add(
            translation->notices,
            "requests can name only the adapters in the catalog; to fetch others on first "
            "use as LoRAX does, give --auto-import 'ORG/*'");
    if (has_flag(translation->native->items, "--adapter-memory-fraction"))
        text_list_add(translation->notices,
                      "--adapter-memory-fraction is a ceiling on the adapters' share of the pool "
                      "here, and KV uses what they leave, so it can be higher than in LoRAX");
}

bool foreign_translate(char **arguments, struct text_list *native, struct text_list *notices,
                       struct error *err)
{
    struct translation translation = {.native = native, .notices = notices};
    bool serves = *arguments && strcmp(*arguments, "serve") == 0;
    struct arguments walk = {.next = arguments + serves};
    translation.parts[PART_MODEL] = serves ? arguments_take(&walk, VALUE_IS_NO_OPTION) : NULL;
    arguments = walk.next;

    /* PORT and DTYPE could be anyone's, so they count only beside LoRAX's name for the model. */
    if (has_flag(arguments, "--model-id") ||
        (!serves && variable("MODEL_ID") && !variable("LORAD_MODEL") &&
         !has_flag(arguments, "--model")))
        translation.origin = FROM_LORAX;
    else if (serves || has_flag(arguments, "--enable-lora")) /* vLLM's image has no `serve` */
        translation.origin = FROM_VLLM;

    /* The variables come first, so that a flag for the same option wins. */
    bool ok =
        (translation.origin != FROM_LORAX || translate_variables(&translation, arguments, err)) &&
        translate_arguments(&translation, arguments, err) && check_tokenizer(&translation, err) &&
        check_adapter_source(&translation, err) && add_layout(&translation, err);
    if (ok)
        add_consequences(&translation);
    text_list_free(&translation.preloaded);
    buffer_free(&translation.origins);
    return ok;
}
