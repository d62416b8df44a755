#include "api/http/tls.h"

#include <event2/bufferevent.h>
#include <event2/bufferevent_ssl.h>
#include <event2/event.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/files/file.h"
#include "base/log.h"
#include "base/memory.h"

#define LOOK_EVERY_S 1

struct tls {
    struct event_base *events;
    struct tls_settings settings;
    SSL_CTX *context;
    struct event *looking;
    char *stamp;          /* of the files, when they were last read */
    struct error failure; /* of the last reload, or zeros */
};

/* ---- Loading */

static const char *key_path_of(const struct tls_settings *settings)
{
    return settings->key_path ? settings->key_path : settings->certificate_path;
}

/* The first error is the cause, and the others its consequences. */
static const char *take_reason(void)
{
    const char *reason = ERR_reason_error_string(ERR_peek_error());
    ERR_clear_error();
    return reason ? reason : "no reason given";
}

/* OpenSSL would ask on the terminal, and the event loop would wait for the answer. */
/* NOLINTNEXTLINE(readability-non-const-parameter): the type is OpenSSL's. */
static int refuse_passphrase(char *buffer, int size, int is_writing, void *was_asked)
{
    (void)buffer, (void)size, (void)is_writing;
    *(bool *)was_asked = true;
    return -1;
}

/* OpenSSL's own message would not name the file, and it would wait on a pipe. */
static bool check_readable(const char *path, struct error *err)
{
    int fd;
    uint64_t size_bytes;
    if (!file_open(path, &fd, &size_bytes, err))
        return false;
    close(fd);
    return true;
}

static bool load_certificate(SSL_CTX *context, const char *path, struct error *err)
{
    return check_readable(path, err) &&
           (SSL_CTX_use_certificate_chain_file(context, path) == 1 ||
            fail(err, ERR_INVALID, "%s is not a usable certificate in PEM (%s)", path,
                 take_reason()));
}

static bool load_key(SSL_CTX *context, const struct tls_settings *settings, struct error *err)
{
    const char *path = key_path_of(settings);
    if (!check_readable(path, err))
        return false;
    bool is_encrypted = false;
    BIO *file = BIO_new_file(path, "r");
    EVP_PKEY *key =
        file ? PEM_read_bio_PrivateKey(file, NULL, refuse_passphrase, &is_encrypted) : NULL;
    bool fits = key && X509_check_private_key(SSL_CTX_get0_certificate(context), key) == 1 &&
                SSL_CTX_use_PrivateKey(context, key) == 1;
    if (is_encrypted)
        error_set(err, ERR_UNSUPPORTED, "",
                  "the key in %s has a passphrase; `openssl pkey` writes it without", path);
    else if (!key)
        error_set(err, ERR_INVALID, "", "%s holds no private key in PEM", path);
    else if (!fits)
        error_set(err, ERR_INVALID, "", "the key in %s is not that of the first certificate in %s",
                  path, settings->certificate_path);
    EVP_PKEY_free(key);
    BIO_free(file);
    ERR_clear_error();
    return fits;
}

static bool configure(SSL_CTX *context, const struct tls_settings *settings, struct error *err)
{
    SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
    /* HTTP's own framing shows a request that was cut off, and many clients just close. */
    SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF |
                                     SSL_OP_CIPHER_SERVER_PREFERENCE);
    /* An idle connection holds no buffers, and a closed one nothing: clients resume by ticket. */
    SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    if (settings->ciphers && SSL_CTX_set_cipher_list(context, settings->ciphers) != 1)
        return fail(err, ERR_INVALID, "--ssl-ciphers: '%s' names no cipher of TLS 1.2 (%s)",
                    settings->ciphers, take_reason());
    if (!load_certificate(context, settings->certificate_path, err))
        return fail_context(err, "--ssl-certfile");
    return load_key(context, settings, err) || fail_context(err, "--ssl-keyfile");
}

/* Changes when either file is written or replaced. The caller frees it. */
static char *stamp_of(const struct tls_settings *settings)
{
    const char *paths[] = {settings->certificate_path, key_path_of(settings)};
    struct buffer stamp = {0};
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        struct stat file = {0};
        stat(paths[i], &file);
        buffer_printf(&stamp, "%lu %ld %ld.%ld ", file.st_ino, file.st_size, file.st_ctim.tv_sec,
                      file.st_ctim.tv_nsec);
    }
    return buffer_take(&stamp);
}

static SSL_CTX *load(struct tls *tls, struct error *err)
{
    free(tls->stamp);
    tls->stamp = stamp_of(&tls->settings);
    ERR_clear_error();
    SSL_CTX *context = SSL_CTX_new(TLS_server_method());
    if (!context)
        error_set(err, ERR_INTERNAL, "", "OpenSSL can't start (%s)", take_reason());
    else if (configure(context, &tls->settings, err))
        return context;
    SSL_CTX_free(context);
    return NULL;
}

/* ---- Dates */

struct date {
    char text[32];
};

static struct date date_of(const ASN1_TIME *time)
{
    struct date date = {"an unreadable date"};
    struct tm parts;
    if (ASN1_TIME_to_tm(time, &parts) == 1)
        strftime(date.text, sizeof date.text, "%Y-%m-%d %H:%M:%S UTC", &parts);
    return date;
}

static bool check_dates(const struct tls *tls, const SSL_CTX *context, struct error *err)
{
    const X509 *certificate = SSL_CTX_get0_certificate(context);
    const ASN1_TIME *from = X509_get0_notBefore(certificate);
    const ASN1_TIME *until = X509_get0_notAfter(certificate);
    const char *path = tls->settings.certificate_path;
    time_t now = time(NULL);
    if (ASN1_TIME_cmp_time_t(until, now) < 0)
        return fail(err, ERR_INVALID, "%s expired on %s", path, date_of(until).text);
    return ASN1_TIME_cmp_time_t(from, now) <= 0 ||
           fail(err, ERR_INVALID, "%s is not valid before %s", path, date_of(from).text);
}

static struct date expiry_of(const struct tls *tls)
{
    return date_of(X509_get0_notAfter(SSL_CTX_get0_certificate(tls->context)));
}

/* ---- Life */

/* A failure is logged unless its message is `known`. */
static void reload(struct tls *tls, const char *known)
{
    struct error err;
    SSL_CTX *context = load(tls, &err);
    if (!context || !check_dates(tls, context, &err)) {
        if (strcmp(err.message, known) != 0)
            log_error("keeping the old certificate, valid until %s: %s", expiry_of(tls).text,
                      err.message);
        tls->failure = err;
        SSL_CTX_free(context);
        return;
    }
    SSL_CTX_free(tls->context); /* Each connection has a reference of its own. */
    tls->context = context;
    tls->failure = (struct error){0};
    log_info("reloaded the certificate, valid until %s", expiry_of(tls).text);
}

void tls_reload(struct tls *tls)
{
    reload(tls, "");
}

/* Files that failed can become good without a change, as when the issuer's clock is ahead. */
static void look_at_files(evutil_socket_t unused, short what, void *context)
{
    (void)unused, (void)what;
    struct tls *tls = context;
    char *stamp = stamp_of(&tls->settings);
    if (strcmp(stamp, tls->stamp) != 0 || tls->failure.code != ERR_NONE)
        reload(tls, tls->failure.message);
    free(stamp);
}

struct tls *tls_new(struct event_base *events, struct tls_settings settings, struct error *err)
{
    struct tls *tls = xmalloc(sizeof *tls);
    *tls = (struct tls){events, settings,
                        .looking = event_new(events, -1, EV_PERSIST, look_at_files, tls)};
    tls->context = load(tls, err);
    if (!tls->context) {
        tls_free(tls);
        return NULL;
    }
    /* There is none to fall back on, and the Unix socket can serve meanwhile. */
    if (!check_dates(tls, tls->context, err))
        log_warning("clients will refuse the certificate: %s", err->message);
    if (settings.follows_files)
        event_add(tls->looking, &(struct timeval){.tv_sec = LOOK_EVERY_S});
    return tls;
}

void tls_free(struct tls *tls)
{
    if (!tls)
        return;
    event_free(tls->looking);
    SSL_CTX_free(tls->context);
    free(tls->stamp);
    free(tls);
}

/* ---- Connections */

struct bufferevent *tls_accept(struct tls *tls, int socket)
{
    SSL *session = SSL_new(tls->context);
    struct bufferevent *channel =
        session ? bufferevent_openssl_socket_new(tls->events, socket, session,
                                                 BUFFEREVENT_SSL_ACCEPTING, BEV_OPT_CLOSE_ON_FREE)
                : NULL;
    if (!channel)
        abort(); /* out of memory, as in xmalloc */
    return channel;
}

bool tls_has_greeted(struct bufferevent *channel)
{
    const SSL *session = bufferevent_openssl_get_ssl(channel);
    return session && BIO_number_written(SSL_get_wbio(session)) > 0;
}

void tls_end_output(struct bufferevent *channel)
{
    SSL *session = bufferevent_openssl_get_ssl(channel);
    if (session && SSL_is_init_finished(session) &&
        !(SSL_get_shutdown(session) & SSL_SENT_SHUTDOWN)) {
        SSL_shutdown(session);
        ERR_clear_error();
    }
}

void tls_log_failure(struct bufferevent *channel)
{
    for (unsigned long code;
         bufferevent_openssl_get_ssl(channel) && (code = bufferevent_get_openssl_error(channel));)
        if (ERR_GET_LIB(code) == ERR_LIB_SSL && ERR_reason_error_string(code))
            log_debug("a client's TLS failed: %s", ERR_reason_error_string(code));
}

void tls_give_up_socket(struct bufferevent *channel)
{
    if (bufferevent_openssl_get_ssl(channel))
        bufferevent_setfd(channel, -1);
}
