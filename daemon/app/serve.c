/* The event loop runs on this thread from the first moment, so that /health answers while start-up
 * does its blocking work on another. */
#include "app/serve.h"

#include <event2/event.h>
#include <event2/thread.h>
#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "adapters/catalog/catalog.h"
#include "api/api.h"
#include "api/http/sockets.h"
#include "api/http/tls.h"
#include "api/routes.h"
#include "app/service_manager.h"
#include "app/startup.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "base/release.h"
#include "engine/replicas/replicas.h"

/* How long the last error frames get to reach their clients. */
#define LAST_FRAMES_S 1

/* How long everything after the drain may take. The catalog is safe from an exit at any point. */
#define EXIT_LIMIT_S 10

/* Larger blocks go back to the system when freed. Left to itself, glibc raises this as far as 32
 * MiB, and each of its arenas then keeps the buffers of some past import. */
#define LARGEST_HEAP_BLOCK_BYTES (128 << 10)

struct daemon {
    const struct options *options;
    struct event_base *events;
    struct event *watches[6];
    struct api *api;
    struct tls *tls; /* NULL without --ssl-certfile */
    struct router router;
    struct startup startup;
    struct stat socket_file; /* zeros until it is ours */
    bool failed;             /* start-up failed, with `error` */
    struct error error;
    bool starting;
    unsigned signals;
    bool out_of_time;
};

/* ---- Listening */

static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static bool listen_on_tcp(struct daemon *daemon, struct error *err)
{
    const struct options *options = daemon->options;
    int socket;
    if (options->tls.certificate_path) {
        daemon->tls = tls_new(daemon->events, options->tls, err);
        if (!daemon->tls)
            return false;
    }
    if (!socket_listen_tcp(options->listen, !options->api_keys.count && !options->no_auth, &socket,
                           err))
        return fail(err, err->code, "--listen: %s%s", err->message,
                    err->code == ERR_FORBIDDEN ? "; give --api-key, or --no-auth to let anyone in"
                                               : "");
    char *address = socket_address(socket);
    log_info("listening on %s://%s", daemon->tls ? "https" : "http", address);
    free(address);
    http_accept_from(daemon->api->http, socket, daemon->tls);
    return true;
}

static bool listen_on_sockets(struct daemon *daemon, struct error *err)
{
    const struct options *options = daemon->options;
    gid_t *group = &daemon->api->access.admin_group;
    int socket;
    if (options->admin_group && !access_find_group(options->admin_group, group, err))
        return fail_context(err, "--admin-group");
    if (!socket_listen_unix(options->socket, *group, &socket, err))
        return fail(err, err->code, "%s; --socket chooses another path", err->message);
    lstat(options->socket, &daemon->socket_file);
    http_accept_from(daemon->api->http, socket, NULL);
    return !options->listen || listen_on_tcp(daemon, err);
}

/* Someone may have deleted ours, and started another daemon on the path. */
static void remove_socket(const struct daemon *daemon)
{
    struct stat found;
    if (lstat(daemon->options->socket, &found) == 0 && found.st_ino == daemon->socket_file.st_ino &&
        found.st_dev == daemon->socket_file.st_dev)
        unlink(daemon->options->socket);
}

/* ---- Events */

static void on_exit_limit(int number)
{
    (void)number;
    static const char line[] = "lorad: exiting without work that is stuck, as on a stalled disk\n";
    alarm(1); /* The log may be stuck too. */
    (void)!write(STDERR_FILENO, line, sizeof line - 1);
    _exit(EXIT_FAILURE);
}

static void on_signal(evutil_socket_t number, short what, void *context)
{
    (void)number, (void)what;
    struct daemon *daemon = context;
    if (daemon->signals++ == 0 && daemon->starting)
        alarm(EXIT_LIMIT_S);
    daemon->startup.cancel = true;
}

/* A closed terminal or a log rotator sends these, and neither means to stop the daemon. */
static void on_ignored_signal(evutil_socket_t number, short what, void *context)
{
    (void)what, (void)context;
    log_info("ignoring SIG%s: there is nothing to reload, and SIGTERM stops lorad",
             number == SIGHUP    ? "HUP"
             : number == SIGUSR1 ? "USR1"
                                 : "USR2");
}

static void on_reload_signal(evutil_socket_t number, short what, void *context)
{
    const struct daemon *daemon = context;
    if (daemon->tls)
        tls_reload(daemon->tls);
    else
        on_ignored_signal(number, what, NULL);
}

static void on_mail(evutil_socket_t descriptor, short what, void *mailbox)
{
    (void)descriptor, (void)what;
    mailbox_deliver(mailbox);
}

static void on_time_up(evutil_socket_t unused, short what, void *context)
{
    (void)unused, (void)what;
    ((struct daemon *)context)->out_of_time = true;
}

static void add_watches(struct daemon *daemon)
{
    struct mailbox *mailbox = daemon->startup.mailbox;
    daemon->watches[0] = evsignal_new(daemon->events, SIGTERM, on_signal, daemon);
    daemon->watches[1] = evsignal_new(daemon->events, SIGINT, on_signal, daemon);
    daemon->watches[2] = event_new(daemon->events, mailbox_descriptor(mailbox),
                                   EV_READ | EV_PERSIST, on_mail, mailbox);
    daemon->watches[3] = evsignal_new(daemon->events, SIGHUP, on_reload_signal, daemon);
    daemon->watches[4] = evsignal_new(daemon->events, SIGUSR1, on_ignored_signal, NULL);
    daemon->watches[5] = evsignal_new(daemon->events, SIGUSR2, on_ignored_signal, NULL);
    for (size_t i = 0; i < COUNT_OF(daemon->watches); i++)
        event_add(daemon->watches[i], NULL);
}

static void run_loop_once(struct daemon *daemon)
{
    event_base_loop(daemon->events, EVLOOP_ONCE);
}

/* ---- Life */

static void start_up(void *context)
{
    struct daemon *daemon = context;
    daemon->failed = !startup_run(&daemon->startup, &daemon->error);
}

static void on_started(void *context)
{
    ((struct daemon *)context)->starting = false;
}

/* Without this, systemd's own time limit would cut a long drain short. */
static void ask_for_time_to_stop(const struct options *options)
{
    char *state = xasprintf("EXTEND_TIMEOUT_USEC=%.0f",
                            (options->drain_timeout_s + EXIT_LIMIT_S + LAST_FRAMES_S) * 1e6);
    service_manager_notify(state);
    free(state);
}

static void serve_until_signal(struct daemon *daemon)
{
    const struct startup *startup = &daemon->startup;
    daemon->api->replicas = startup->replicas;
    daemon->api->access.keys = startup->keys;
    log_info("ready in %.1f s on %s: %s with %zu adapters",
             (double)(clock_wall_ms() - startup->started_ms) / 1000, daemon->options->socket,
             startup->base.served_name, catalog_count(startup->catalog));
    history_event(startup->history, EVENT_DAEMON, NULL, NULL, "Started lorad %s", LORAD_VERSION);
    service_manager_notify("READY=1");
    while (!daemon->signals)
        run_loop_once(daemon);
    service_manager_notify("STOPPING=1");
    ask_for_time_to_stop(daemon->options);
    history_event(startup->history, EVENT_DAEMON, NULL, NULL, "Stopped by a signal");
    replicas_drain(startup->replicas);
}

/* Until every reply has been sent, the time is up, or another signal comes. */
static void finish_replies(struct daemon *daemon, double limit_s)
{
    struct event *timer = evtimer_new(daemon->events, on_time_up, daemon);
    int64_t limit_us = (int64_t)(limit_s * 1e6);
    struct timeval limit = {limit_us / 1000000, limit_us % 1000000};
    evtimer_add(timer, &limit);
    daemon->out_of_time = false;
    unsigned signals = daemon->signals;
    while (http_is_busy(daemon->api->http) && !daemon->out_of_time && daemon->signals == signals)
        run_loop_once(daemon);
    event_free(timer);
}

static void shut_down(struct daemon *daemon)
{
    daemon->api->stopping = true;
    if (daemon->api->replicas && http_is_busy(daemon->api->http))
        log_info("stopping: requests have %g s to finish; another signal ends them now",
                 daemon->options->drain_timeout_s);
    finish_replies(daemon, daemon->options->drain_timeout_s);
    alarm(EXIT_LIMIT_S);
    daemon->api->replicas = NULL;
    startup_stop_engines(&daemon->startup);
    finish_replies(daemon, LAST_FRAMES_S);
    while (daemon->api->tasks > 0)
        run_loop_once(daemon);

    remove_socket(daemon);
    api_free(daemon->api);
    tls_free(daemon->tls);
    startup_free(&daemon->startup);
    for (size_t i = 0; i < COUNT_OF(daemon->watches); i++)
        event_free(daemon->watches[i]);
    mailbox_free(daemon->startup.mailbox);
    alarm(0);
}

static bool run(struct daemon *daemon, struct error *err)
{
    if (!listen_on_sockets(daemon, err))
        return false;
    daemon->starting = true;
    api_run_sized(daemon->api, 0, start_up, on_started, daemon);
    while (daemon->starting)
        run_loop_once(daemon);
    if (!daemon->failed)
        serve_until_signal(daemon);
    *err = daemon->error;
    return daemon->signals > 0;
}

bool serve(const struct options *options, struct error *err)
{
    signal(SIGPIPE, SIG_IGN);
    signal(SIGHUP, SIG_IGN);  /* before the event loop watches it, and after */
    signal(SIGXFSZ, SIG_IGN); /* A write past `ulimit -f` then fails like any other. */
    sigaction(
        SIGALRM,
        &(struct sigaction){.sa_handler = on_exit_limit, .sa_flags = SA_RESETHAND | SA_NODEFER},
        NULL);
    raise_descriptor_limit();
    mallopt(M_MMAP_THRESHOLD, LARGEST_HEAP_BLOCK_BYTES);
    json_object_seed(0); /* once, before there are threads */
    /* Without TZ, glibc reads the zone afresh for each date in a zip file, from any thread. */
    setenv("TZ", ":/etc/localtime", 0);
    tzset();
    evthread_use_pthreads();

    struct daemon daemon = {.options = options, .startup.options = options};
    daemon.events = event_base_new();
    if (!daemon.events)
        return fail_errno(err, "create the event loop");
    daemon.startup.mailbox = mailbox_new(err);
    bool ok = daemon.startup.mailbox != NULL;
    if (ok) {
        struct access_rules access = {options->api_keys.items,
                                      options->admin_key,
                                      NO_GROUP,
                                      .no_auth = options->no_auth,
                                      .plain_listen =
                                          options->tls.certificate_path ? NULL : options->listen,
                                      .metrics_key = options->metrics_key,
                                      .public_metrics = options->public_metrics};
        daemon.api = api_new(daemon.events, access, (int64_t)(options->client_timeout_s * 1e6),
                             routes_dispatch, &daemon.router);
        daemon.router = (struct router){daemon.api, options->root_path, &daemon.startup.service};
        http_form_errors(daemon.api->http, routes_error_json);
        http_limit_memory(daemon.api->http, options->client_memory_bytes);
        http_allow_origins(daemon.api->http, (struct cors_rules){options->allowed_origins.items,
                                                                 options->allow_credentials});
        add_watches(&daemon);
        ok = run(&daemon, err);
        shut_down(&daemon);
    }
    event_base_free(daemon.events);
    libevent_global_shutdown();
    return ok;
}
