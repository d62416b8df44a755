/* s3.c - reaches S3 with the environment's settings.
 *
 *   s3 SOURCE FILE    for each line of input, downloads that object to FILE and prints "ok" or the
 * error s3                prints the addresses of S3 and STS, and connects to neither
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "hub/s3/config.h"
#include "hub/s3/s3.h"

static bool ignore_progress(void *context, uint64_t file_bytes, struct error *err)
{
    (void)context, (void)file_bytes, (void)err;
    return true;
}

static bool print_endpoints(void)
{
    struct aws_config config;
    struct error err;
    bool ok = aws_config_read(&config, &err);
    for (enum aws_service service = AWS_S3; ok && service <= AWS_STS; service++) {
        char *endpoint = aws_endpoint(&config, service, config.region);
        puts(endpoint);
        free(endpoint);
    }
    aws_config_free(&config);
    return ok;
}

int main(int argc, char **argv)
{
    if (argc < 3)
        return !print_endpoints();
    for (char name[256]; fgets(name, sizeof name, stdin);) {
        *strchrnul(name, '\n') = '\0';
        unlink(argv[2]);
        struct error err;
        struct s3 *s3 = s3_open(argv[1], (struct hub_request){0}, &err);
        bool ok = s3 && s3_download(s3, name, argv[2], ignore_progress, NULL, &err);
        s3_close(s3);
        puts(ok ? "ok" : err.message);
        fflush(stdout);
    }
    return 0;
}
