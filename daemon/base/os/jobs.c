#include "base/os/jobs.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/os/actor.h"
#include "base/os/cgroup.h"
#include "base/size.h"

struct job {
    STAILQ_ENTRY(job) link;
    void (*run)(void *context);
    void *context;
    struct actor actor;
};

/* Exists while it has a job, queued or running. */
struct owner {
    TAILQ_ENTRY(owner) link;
    STAILQ_HEAD(, job) queue;
    unsigned running;
    char name[];
};

struct jobs {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    TAILQ_HEAD(, owner) owners; /* the one that started a job last is last */
    unsigned running;
    bool stopping;
    unsigned thread_count;
    pthread_t threads[];
};

/* Whose job may start now, or NULL. */
static struct owner *next_owner(const struct jobs *jobs)
{
    bool half_idle = jobs->running < jobs->thread_count / 2;
    struct owner *owner, *best = NULL;
    TAILQ_FOREACH (owner, &jobs->owners, link) {
        bool may_start = half_idle || !owner->running || !*owner->name;
        if (may_start && !STAILQ_EMPTY(&owner->queue) && (!best || owner->running < best->running))
            best = owner;
    }
    return best;
}

/* With the lock held, which it gives up meanwhile. */
static void run_next_job(struct jobs *jobs, struct owner *owner)
{
    struct job *job = STAILQ_FIRST(&owner->queue);
    STAILQ_REMOVE_HEAD(&owner->queue, link);
    TAILQ_REMOVE(&jobs->owners, owner, link);
    TAILQ_INSERT_TAIL(&jobs->owners, owner, link);
    owner->running++;
    jobs->running++;
    if (next_owner(jobs))
        pthread_cond_signal(&jobs->changed);

    pthread_mutex_unlock(&jobs->lock);
    actor_set(job->actor);
    job->run(job->context);
    free(job);
    pthread_mutex_lock(&jobs->lock);

    jobs->running--;
    if (--owner->running == 0 && STAILQ_EMPTY(&owner->queue)) {
        TAILQ_REMOVE(&jobs->owners, owner, link);
        free(owner);
    }
}

static void *serve(void *context)
{
    struct jobs *jobs = context;
    pthread_mutex_lock(&jobs->lock);
    for (struct owner *owner; (owner = next_owner(jobs)) || !jobs->stopping;)
        if (owner)
            run_next_job(jobs, owner);
        else
            pthread_cond_wait(&jobs->changed, &jobs->lock);
    pthread_mutex_unlock(&jobs->lock);
    return NULL;
}

struct jobs *jobs_start(const char *name, unsigned threads)
{
    struct jobs *jobs = xcalloc(1, sizeof *jobs + threads * sizeof(pthread_t));
    pthread_mutex_init(&jobs->lock, NULL);
    pthread_cond_init(&jobs->changed, NULL);
    TAILQ_INIT(&jobs->owners);
    jobs->thread_count = threads;

    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (unsigned i = 0; i < threads; i++) {
        int status = pthread_create(&jobs->threads[i], NULL, serve, jobs);
        if (status != 0) {
            log_error("cannot start the %s threads: %s", name, strerror(status));
            abort();
        }
        pthread_setname_np(jobs->threads[i], name);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return jobs;
}

static struct owner *find_or_add_owner(struct jobs *jobs, const char *name)
{
    struct owner *owner;
    TAILQ_FOREACH (owner, &jobs->owners, link)
        if (strcmp(owner->name, name) == 0)
            return owner;
    owner = xcalloc(1, sizeof *owner + strlen(name) + 1);
    memcpy(owner->name, name, strlen(name));
    STAILQ_INIT(&owner->queue);
    TAILQ_INSERT_TAIL(&jobs->owners, owner, link);
    return owner;
}

void jobs_add(struct jobs *jobs, void (*run)(void *context), void *context)
{
    jobs_add_for(jobs, "", run, context);
}

void jobs_add_for(struct jobs *jobs, const char *owner_name, void (*run)(void *context),
                  void *context)
{
    struct job *job = xmalloc(sizeof *job);
    *job = (struct job){.run = run, .context = context, .actor = actor_current()};
    pthread_mutex_lock(&jobs->lock);
    struct owner *owner = find_or_add_owner(jobs, owner_name);
    STAILQ_INSERT_TAIL(&owner->queue, job, link);
    pthread_cond_signal(&jobs->changed);
    pthread_mutex_unlock(&jobs->lock);
}

void jobs_stop(struct jobs *jobs)
{
    if (!jobs)
        return;
    pthread_mutex_lock(&jobs->lock);
    jobs->stopping = true;
    pthread_cond_broadcast(&jobs->changed);
    pthread_mutex_unlock(&jobs->lock);
    for (unsigned i = 0; i < jobs->thread_count; i++)
        pthread_join(jobs->threads[i], NULL);
    pthread_cond_destroy(&jobs->changed);
    pthread_mutex_destroy(&jobs->lock);
    free(jobs);
}

struct range {
    atomic_size_t next;
    size_t count;
    void (*run)(void *context, size_t index);
    void *context;
};

static void work_through(void *context)
{
    struct range *range = context;
    for (size_t i = range->next++; i < range->count; i = range->next++)
        range->run(range->context, i);
}

void jobs_for_each(unsigned threads, size_t count, void (*run)(void *context, size_t index),
                   void *context)
{
    struct range range = {0, count, run, context};
    unsigned others = (unsigned)MAX(MIN(threads, count), 1) - 1;
    struct jobs *jobs = jobs_start("for-each", others);
    for (unsigned i = 0; i < others; i++)
        jobs_add(jobs, work_through, &range);
    work_through(&range);
    jobs_stop(jobs);
}

unsigned jobs_core_count(void)
{
    cpu_set_t allowed;
    uint64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
    uint64_t quota = cgroup_cores();
    return (unsigned)MIN(cores, quota);
}
