/* finds_itself PORT: answers each connection with a number drawn at the start, its own path, and
 * the path that a child reports after running that path again. The child is given no port. */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

static char *own_path(void) {
  static char path[4096];
  ssize_t size = readlink("/proc/self/exe", path, sizeof path - 1);
  path[size < 0 ? 0 : size] = 0;
  return path;
}

int main(int count, char **words) {
  if (count < 2) return puts(own_path()) < 0;
  unsigned long born;
  if (getrandom(&born, sizeof born, 0) != sizeof born) return 2;
  struct sockaddr_in address = {AF_INET, htons(atoi(words[1])), {htonl(INADDR_LOOPBACK)}};
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 8)) return 3;
  for (;;) {
    int client = accept(listener, NULL, NULL);
    char request;
    if (read(client, &request, 1) == 1) { /* a probe of the port sends nothing */
      dprintf(client, "%lx\n%s\n", born, own_path());
      if (!fork()) {
        dup2(client, STDOUT_FILENO);
        _exit(execl(own_path(), own_path(), NULL));
      }
      wait(NULL);
    }
    close(client);
  }
}
