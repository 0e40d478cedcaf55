import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.DateTimeException;
import java.time.LocalDate;
import java.time.LocalTime;
import java.time.ZoneId;
import java.time.ZonedDateTime;
import java.time.format.DateTimeFormatter;
import java.time.format.DateTimeFormatterBuilder;
import java.time.format.ResolverStyle;
import java.time.temporal.ChronoField;
import java.time.temporal.TemporalAccessor;
import java.time.temporal.TemporalQueries;
import java.util.Locale;

/** Reads lines of tab-separated pattern, zone and text, and prints the epoch milliseconds of each, or "invalid". */
public class ParseTimes {
    public static void main(String[] arguments) {
        var reader = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        reader.lines().map(line -> line.split("\t", -1)).forEach(columns -> {
            DateTimeFormatter formatter = new DateTimeFormatterBuilder()
                    .appendPattern(columns[0])
                    .parseDefaulting(ChronoField.ERA, 1)
                    .toFormatter(Locale.US)
                    .withResolverStyle(ResolverStyle.STRICT);
            try {
                System.out.println(toEpochMillis(formatter.parse(columns[2]), ZoneId.of(columns[1])));
            } catch (DateTimeException error) {
                System.out.println("invalid");
            }
        });
    }

    private static long toEpochMillis(TemporalAccessor fields, ZoneId defaultZone) {
        ZoneId zone = fields.query(TemporalQueries.offset());
        if (zone == null) {
            zone = fields.query(TemporalQueries.zoneId());
        }
        LocalTime time = fields.query(TemporalQueries.localTime());
        return ZonedDateTime.of(
                        LocalDate.from(fields), time == null ? LocalTime.MIDNIGHT : time, zone == null ? defaultZone : zone)
                .toInstant()
                .toEpochMilli();
    }
}
