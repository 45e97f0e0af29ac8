// secrets PORT: answers each connection with a number drawn at the start, then with new ones.
package main

import (
	secure "crypto/rand"
	"fmt"
	"math/rand"
	"net"
	"os"
	"runtime"
)

func token() []byte {
	data := make([]byte, 16)
	secure.Read(data)
	return data
}

func main() {
	runtime.LockOSThread() // each thread has generators of its own
	born := token()
	listener, _ := net.Listen("tcp", "127.0.0.1:"+os.Args[1])
	for {
		client, _ := listener.Accept()
		fmt.Fprintf(client, "%x %x %x", born, token(), rand.Uint64())
		client.Close()
	}
}
