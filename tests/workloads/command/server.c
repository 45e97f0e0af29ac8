/* server HOST PORT: answers each connection with one line, in no protocol but TCP.
 * The line holds a number drawn at the start, the content of data.txt, and $GREETING.
 * With -DCUDA, the number and 4 MiB around it live in GPU memory. */
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#ifdef CUDA
int cudaMalloc(void **, size_t);
int cuMemcpyHtoD_v2(void *, const void *, size_t), cuMemcpyDtoH_v2(void *, const void *, size_t);
#endif

int main(int count, char **words) {
  char data[64] = "";
  unsigned long born;
  const char *greeting = getenv("GREETING");
  FILE *file = fopen("data.txt", "r");
  if (count < 3 || !file || fscanf(file, "%63s", data) != 1 || fclose(file)) return 2;
  if (getrandom(&born, sizeof born, 0) != sizeof born) return 3;
#ifdef CUDA
  char *memory;
  if (cudaMalloc((void **)&memory, 4 << 20)) return 4;
  if (cuMemcpyHtoD_v2(memory + (3 << 20), &born, sizeof born)) return 4;
#endif

  struct addrinfo *address, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICHOST};
  if (getaddrinfo(words[1], words[2], &hints, &address)) return 5;
  int listener = socket(address->ai_family, SOCK_STREAM, 262), on = 1; /* Multipath TCP, like Go */
  if (listener < 0) listener = socket(address->ai_family, SOCK_STREAM, 0);
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (bind(listener, address->ai_addr, address->ai_addrlen) || listen(listener, 64))
    return perror("cannot listen"), 6;
  for (;;) {
    int client = accept(listener, NULL, NULL);
#ifdef CUDA
    born = 0;
    if (cuMemcpyDtoH_v2(&born, memory + (3 << 20), sizeof born)) return 7;
#endif
    char line[256];
    int size = snprintf(line, sizeof line, "%lx %s %s\n", born, data, greeting ? greeting : "-");
    send(client, line, size, MSG_NOSIGNAL);
    close(client);
  }
}
