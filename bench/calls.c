/* Both ends of the model call benchmarks, over kept-alive HTTP. Requests and replies come from files.
 *
 *   calls origin ADDRESS REPLY                   answer each request to port 8000 with REPLY
 *   calls client ADDRESS PORT REQUEST BYTES CLIENTS CALLS
 *                                                print calls a second, and the median ms to the reply's first event;
 *                                                fail on a reply that is not a 200 of at least BYTES
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { BLOCK = 1 << 20, MAX_CLIENTS = 64 };

static struct sockaddr_in address = {.sin_family = AF_INET};
static char message[BLOCK];
static long message_size, least_reply, calls_each;
static const int on = 1;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void *answer(void *connection) {
    int peer = (long)connection;
    char *request = malloc(BLOCK + 1), *body, *length;
    long have = 0, got;
    setsockopt(peer, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    while ((got = read(peer, request + have, BLOCK - have)) > 0) {
        request[have += got] = 0;
        if ((body = strstr(request, "\r\n\r\n")) && (length = strcasestr(request, "content-length:")) &&
            have >= body + 4 - request + atol(length + 15)) {
            send(peer, message, message_size, MSG_NOSIGNAL);
            have = 0;
        }
    }
    free(request);
    close(peer);
    return NULL;
}

static int is_whole(const char *reply, long have) {
    const char *body = memmem(reply, have, "\r\n\r\n", 4), *length;
    if (body && (length = memmem(reply, body - reply, "Content-Length:", 15)))
        return have >= body + 4 - reply + atol(length + 15);
    return body && !memcmp(reply + have - 7, "\r\n0\r\n\r\n", 7);
}

static void *call(void *results) {
    double *waits = results;
    char *reply = malloc(BLOCK);
    int server = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(server, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (connect(server, (struct sockaddr *)&address, sizeof address))
        err(1, "cannot connect");
    for (long n = 0; n < calls_each; n++) {
        double began = now();
        long have = 0, got = write(server, message, message_size);
        while (!is_whole(reply, have)) {
            if ((got = read(server, reply + have, BLOCK - have)) <= 0 || memcmp(reply + 9, "200", 3))
                errx(1, "a bad reply: %.300s", reply);
            have += got;
            if (!waits[n] && memmem(reply, have, "data:", 5))
                waits[n] = (now() - began) * 1000;
        }
        if (have < least_reply)
            errx(1, "got only %ld bytes", have);
    }
    return NULL;
}

static int ascending(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

int main(int argc, char **argv) {
    pthread_t threads[MAX_CLIENTS];
    int is_origin = argc == 4 && !strcmp(argv[1], "origin");
    if (!is_origin && (argc != 8 || atoi(argv[6]) > MAX_CLIENTS))
        errx(2, "see the top of calls.c for the arguments");
    address.sin_addr.s_addr = inet_addr(argv[2]);
    address.sin_port = htons(is_origin ? 8000 : atoi(argv[3]));
    message_size = read(open(argv[is_origin ? 3 : 4], O_RDONLY), message, BLOCK);
    if (is_origin) {
        int listener = socket(AF_INET, SOCK_STREAM, 0);
        setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
        if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 128))
            err(1, "cannot listen");
        while (!pthread_create(threads, NULL, answer, (void *)(long)accept(listener, NULL, NULL)))
            pthread_detach(threads[0]);
        return 1;
    }
    least_reply = atol(argv[5]);
    long clients = atoi(argv[6]), total = clients * (calls_each = atol(argv[7]));
    double *waits = calloc(total, sizeof *waits), began = now();
    for (int n = 0; n < clients; n++)
        pthread_create(&threads[n], NULL, call, waits + n * calls_each);
    for (int n = 0; n < clients; n++)
        pthread_join(threads[n], NULL);
    double rate = total / (now() - began);
    qsort(waits, total, sizeof *waits, ascending);
    printf("%f %f\n", rate, waits[total / 2]);
}
