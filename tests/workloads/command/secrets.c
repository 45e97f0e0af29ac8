/* secrets PORT: answers each connection with a number drawn at the start, then with new random
 * bytes from each library that it is built with. With -DOPENSSL, the answer goes through TLS. */
#include <arpa/inet.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#ifdef OPENSSL
#include <gnutls/crypto.h>
#include <openssl/ssl.h>
#include <uuid/uuid.h>
#endif

static uint64_t born, state[4];

static uint64_t own_token(void) {
  uint64_t mixed = state[0] ^ state[3];
  memmove(state, state + 1, 3 * sizeof *state);
  return state[3] = mixed * 0x9e3779b97f4a7c15 + 1;
}

int main(int count, char **words) {
  if (count < 2 || getrandom(&born, sizeof born, 0) < 0) return 2;
  signal(SIGPIPE, SIG_IGN);
#ifdef OPENSSL
  SSL_CTX *context = SSL_CTX_new(TLS_server_method());
  SSL_CTX_set_cipher_list(context, "AECDH-AES128-SHA:@SECLEVEL=0"); /* needs no certificate */
  SSL_CTX_set_max_proto_version(context, TLS1_2_VERSION);
#elif defined(SRAND)
  srand(born);
#else
  if (getrandom(state, OWN_SEED, 0) < 0) return 2;
#endif

  struct sockaddr_in address = {AF_INET, htons(atoi(words[1])), {htonl(INADDR_LOOPBACK)}, {0}};
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, (void *)&address, sizeof address) || listen(listener, 64)) return 3;
  for (;;) {
    int client = accept(listener, NULL, NULL);
#ifdef OPENSSL
    uint64_t key, nonce, uuid[2];
    gnutls_rnd(GNUTLS_RND_KEY, &key, sizeof key);
    gnutls_rnd(GNUTLS_RND_NONCE, &nonce, sizeof nonce);
    uuid_generate_random((void *)uuid);
    SSL *tls = SSL_new(context);
    SSL_set_fd(tls, client);
    if (SSL_accept(tls) == 1) {
      uint64_t hello;
      char line[256];
      SSL_get_server_random(tls, (void *)&hello, sizeof hello);
      SSL_write(tls, line, sprintf(line, "%lx %lx %lx %lx %lx", born, hello, key, nonce, *uuid));
      SSL_shutdown(tls);
    }
    SSL_free(tls);
#else
    dprintf(client, "%lx %lx %x", born, own_token(), rand());
#endif
    close(client);
  }
}
