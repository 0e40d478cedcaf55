import io.apicurio.registry.utils.converter.avro.AvroData;
import io.debezium.embedded.Connect;
import io.debezium.engine.DebeziumEngine;
import org.apache.avro.generic.GenericDatumWriter;
import org.apache.avro.io.EncoderFactory;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.json.JsonConverter;
import org.apache.kafka.connect.source.SourceRecord;

final AvroData avroData = new AvroData(100);
final JsonConverter jsonConverter = new JsonConverter();

/**
 * Runs Debezium with the properties in {@code arguments} (NAME=VALUE), and prints one line per record: the topic, then
 * the JSON, the Avro schema and the Avro bytes of the key and of the value. Tabs separate the cells.
 */
void main(String[] arguments) throws IOException {
    var properties = new Properties();
    properties.load(new StringReader(String.join("\n", arguments)));
    jsonConverter.configure(Map.of(), false);
    DebeziumEngine.create(Connect.class).using(properties).notifying(event -> printRecord(event.value())).build().run();
}

void printRecord(SourceRecord record) {
    var key = encodeData(record.keySchema(), record.key());
    var value = encodeData(record.valueSchema(), record.value());
    IO.println(String.join("\t", record.topic(), key, value));
}

String encodeData(Schema schema, Object data) {
    if (data == null) {
        return "\t\t";
    }
    var avroSchema = avroData.fromConnectSchema(schema);
    var avroBytes = new ByteArrayOutputStream();
    try {
        var encoder = EncoderFactory.get().directBinaryEncoder(avroBytes, null);
        new GenericDatumWriter<>(avroSchema).write(avroData.fromConnectData(schema, data), encoder);
    } catch (IOException error) {
        throw new UncheckedIOException(error);
    }
    var json = new String(jsonConverter.fromConnectData("", schema, data), StandardCharsets.UTF_8);
    return String.join("\t", json, avroSchema.toString(), HexFormat.of().formatHex(avroBytes.toByteArray()));
}
