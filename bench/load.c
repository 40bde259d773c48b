/* Both ends of the tunnel benchmarks, in C so that the proxy between them is what gets measured.
 *
 *   load origin ADDRESS BYTES                                answer each connection to port 443 with BYTES
 *   load client PROXY_PORT HOST HELLO BYTES CLIENTS TUNNELS  print the seconds taken; fail on any short reply
 */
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

enum { BLOCK = 1 << 18, MAX_THREADS = 64 };

static struct sockaddr_in address = {.sin_family = AF_INET};
static char request[512], hello[8192];
static long hello_size, reply_size, tunnels_each;
static int listener;
static const int on = 1;

static void *origin(void *unused) {
    char *block = calloc(1, BLOCK);
    for (;;) {
        int peer = accept(listener, NULL, NULL);
        long left = read(peer, block, BLOCK) > 0 ? reply_size : 0, sent;
        while (left > 0 && (sent = send(peer, block, left < BLOCK ? left : BLOCK, MSG_NOSIGNAL)) > 0)
            left -= sent;
        close(peer);
    }
    return unused;
}

static void *client(void *unused) {
    char *block = malloc(BLOCK);
    for (long n = 0; n < tunnels_each; n++) {
        int proxy = socket(AF_INET, SOCK_STREAM, 0);
        long got, total = 0;
        setsockopt(proxy, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        if (connect(proxy, (struct sockaddr *)&address, sizeof address) || write(proxy, request, strlen(request)) < 0)
            err(1, "cannot reach the proxy");
        if (read(proxy, block, BLOCK) < 12 || memcmp(block + 9, "200", 3) || write(proxy, hello, hello_size) < 0)
            errx(1, "the proxy gave no tunnel");
        while ((got = read(proxy, block, BLOCK)) > 0)
            total += got;
        if (total != reply_size)
            errx(1, "got %ld bytes of %ld", total, reply_size);
        close(proxy);
    }
    return unused;
}

static double run_threads(void *(*work)(void *), int count) {
    pthread_t threads[MAX_THREADS];
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int n = 0; n < count; n++)
        pthread_create(&threads[n], NULL, work, NULL);
    for (int n = 0; n < count; n++)
        pthread_join(threads[n], NULL);
    clock_gettime(CLOCK_MONOTONIC, &end);
    return (end.tv_sec - start.tv_sec) + (end.tv_nsec - start.tv_nsec) / 1e9;
}

int main(int argc, char **argv) {
    if (argc == 4 && !strcmp(argv[1], "origin")) {
        address.sin_addr.s_addr = inet_addr(argv[2]);
        address.sin_port = htons(443);
        reply_size = atol(argv[3]);
        listener = socket(AF_INET, SOCK_STREAM, 0);
        setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
        if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 4096))
            err(1, "cannot listen");
        run_threads(origin, 32);
    } else if (argc == 8 && !strcmp(argv[1], "client") && atoi(argv[6]) <= MAX_THREADS) {
        address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        address.sin_port = htons(atoi(argv[2]));
        snprintf(request, sizeof request, "CONNECT %s:443 HTTP/1.1\r\nHost: %s:443\r\n\r\n", argv[3], argv[3]);
        hello_size = read(open(argv[4], O_RDONLY), hello, sizeof hello);
        reply_size = atol(argv[5]);
        tunnels_each = atol(argv[7]);
        printf("%f\n", run_threads(client, atoi(argv[6])));
    } else
        errx(2, "see the top of load.c for the arguments");
}
