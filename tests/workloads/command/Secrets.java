// Secrets PORT [ALGORITHM]: answers each connection with a number drawn at the start, then new ones.
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.security.SecureRandom;
import java.util.UUID;

public class Secrets {
    public static void main(String[] words) throws Exception {
        SecureRandom random = words.length > 1 ? SecureRandom.getInstance(words[1]) : new SecureRandom();
        long born = random.nextLong();
        ServerSocket listener = new ServerSocket(Integer.parseInt(words[0]), 64, InetAddress.getLoopbackAddress());
        while (true) {
            try (Socket client = listener.accept()) {
                String line = born + " " + random.nextLong() + " " + UUID.randomUUID();
                client.getOutputStream().write(line.getBytes());
            } catch (java.io.IOException error) {
                continue;
            }
        }
    }
}
